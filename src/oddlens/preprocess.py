"""From a uint8 picture to a model's input. A monitor stores this, and an export holds it in its graph."""

from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

Side = Annotated[int, Field(gt=0, le=16384)]


class Preprocess(BaseModel):
    """Resize, scale to 0..1, then normalise. The whole frame is kept: nothing is cropped or padded.

    `size` is a fixed (height, width). Without it the aspect ratio is kept and height + width becomes `span`,
    which holds the cost nearly constant; smaller pictures keep their size unless `enlarge` is set.
    Both sides are rounded to `multiple`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    size: tuple[Side, Side] | None = None
    span: Side = 3072
    enlarge: bool = False
    multiple: Side = 1
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        if self.size is not None:
            return self.size
        # Integer arithmetic only, so that an exported graph repeats it exactly.
        span: Any = self.span if self.enlarge else torch.sym_min(self.span, height + width)
        return self.rounded(height * span // (height + width)), self.rounded(width * span // (height + width))

    def rounded(self, side: int) -> int:
        steps: Any = torch.sym_max(1, (side + self.multiple // 2) // self.multiple)
        return steps * self.multiple

    def __call__(self, frames: Tensor) -> Tensor:
        """uint8 `[B,H,W,3]` to float32 `[B,3,h,w]`."""
        size = self.input_size(frames.shape[1], frames.shape[2])
        # In float32, as the uint8 kernel's rounding would set the CPU apart from other devices and from exports.
        pixels = frames.permute(0, 3, 1, 2).float()
        if torch.compiler.is_exporting() or pixels.shape[2:] != size:
            pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
        return self.normalise(pixels)

    def normalise(self, pixels: Tensor) -> Tensor:
        """`[B,3,h,w]` in 0..255 to the model's input."""
        mean, std = self._statistics(pixels.device)
        return (pixels.float() - 255 * mean) / (255 * std)

    def colours(self, inputs: Tensor) -> Tensor:
        """A model's input back to RGB in 0..1."""
        mean, std = self._statistics(inputs.device)
        return inputs.float() * std + mean

    def _statistics(self, device: torch.device) -> tuple[Tensor, Tensor]:
        mean, std = torch.tensor([self.mean, self.std], device=device)[..., None, None]
        return mean, std
