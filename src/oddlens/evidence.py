"""What a score sees: to a score, an image, a pixel and a box are all a feature vector with a logit vector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from oddlens.errors import InputError

# Labels are class numbers from 0, or one of these two.
VOID = -1
UNKNOWN = -2


@dataclass(frozen=True)
class Evidence:
    """`features [N,D,...]` and `logits [N,C,...]`, with channels on axis 1, as in `cross_entropy`.

    A backbone with no head has C = 0. `layers` holds the pooled channels `[N,D_i]` of earlier blocks.
    """

    features: Tensor
    logits: Tensor
    layers: tuple[Tensor, ...] = ()

    def __post_init__(self) -> None:
        features, logits = self.features.shape, self.logits.shape
        if len(features) < 2 or len(logits) < 2 or (features[0], *features[2:]) != (logits[0], *logits[2:]):
            raise InputError(
                f"Features {tuple(features)} and logits {tuple(logits)} do not match: "
                "give [N,D,...] and [N,C,...], with channels on axis 1."
            )

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: Tensor | slice) -> Self:
        return self.map(lambda tensor: tensor[index])

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.features, self.logits, *self.layers)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(change(self.features), change(self.logits), tuple(map(change, self.layers)))

    def rows(self) -> Self:
        """One row per pixel, `[N*H*W,D]`. It copies, so keep it off the scoring path."""
        return self.map(lambda tensor: tensor.movedim(1, -1).flatten(0, -2))

    @classmethod
    def cat(cls, parts: Sequence["Evidence"]) -> Self:
        features, logits, *layers = (torch.cat(group) for group in zip(*(p.tensors for p in parts), strict=True))
        return cls(features, logits, tuple(layers))
