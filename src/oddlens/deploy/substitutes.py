"""Equal formulas for the few operations that the exporters trace wrongly when sizes may change."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class PoolingAtAnySize(TorchFunctionMode):
    """Traced, the adaptive pooling of PSPNet and UperNet keeps the windows of the example's size."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function is F.adaptive_avg_pool2d and len(args) == 2:
            maps, size = args
            rows, columns = (size, size) if isinstance(size, int) else size
            if rows and columns and rows * columns > 1:
                return _windows(rows, maps.shape[-2]) @ maps @ _windows(columns, maps.shape[-1]).T
        return function(*args, **(kwargs or {}))


def _windows(count: int, side: int) -> Tensor:
    """`[count,side]`: each row averages over one of adaptive pooling's windows."""
    window, cell = torch.arange(count)[:, None], torch.arange(side)
    inside = ((cell + 1) * count > window * side) & (cell * count < (window + 1) * side)
    return inside / inside.sum(1, keepdim=True)


@contextmanager
def resizing_in_float64(model: nn.Module) -> Iterator[None]:
    """Traced, torchvision's detectors work out their input size in float32, which is often a pixel off."""
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    transforms: list[Any] = [part for part in model.modules() if type(part) is GeneralizedRCNNTransform]
    stock = [each for each in transforms if each.fixed_size is None and "resize" not in vars(each)]
    for transform in stock:
        transform.resize = partial(_resize, transform)
    try:
        yield
    finally:
        for transform in stock:
            del transform.resize


def _resize(transform: Any, image: Tensor, target: None) -> tuple[Tensor, None]:
    sides = torch._shape_as_tensor(image)[1:].double()
    # No single numbers, which the exporter would turn back into float32.
    limits = torch.tensor([transform.min_size[-1], transform.max_size], dtype=torch.float64)
    size: Any = (sides * (limits / sides.sort().values).amin(0, keepdim=True)).long()
    return F.interpolate(image[None], (size[0], size[1]), mode="bilinear")[0], target
