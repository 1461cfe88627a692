"""Whether a model is right as often as it is confident."""

from dataclasses import dataclass

import torch
from torch import Tensor

BINS = 15


@dataclass(frozen=True)
class Reliability:
    """`[3, BINS]` sums over equal bins of confidence: examples, their confidence, and right answers. They add up."""

    sums: Tensor

    @classmethod
    def of(cls, probabilities: Tensor, labels: Tensor) -> "Reliability":
        """From `[N,C,...]` and `[N,...]`. Void and unknown labels, which are negative, are left out."""
        confidence = probabilities.amax(1)
        right = probabilities.gather(1, labels.long().clamp_min(0)[:, None])[:, 0] == confidence
        bins = torch.where(labels >= 0, ((confidence * BINS).ceil().int() - 1).clamp(0, BINS - 1), BINS).flatten()
        # Whole millionths add up exactly, in any order, and on devices that lack float64.
        columns = (torch.ones_like(confidence), confidence, right.float())
        amounts = torch.stack([(column.flatten() * 1e6).round().long() for column in columns])
        sums = amounts.new_zeros(3, BINS + 1).scatter_add_(1, bins.long().expand(3, -1), amounts)
        return cls(sums[:, :BINS])

    def __add__(self, other: "Reliability") -> "Reliability":
        return Reliability(self.sums + other.sums)

    @property
    def shares(self) -> Tensor:
        """The confidence histogram."""
        return self.sums[0] / self.sums[0].sum()

    @property
    def confidence(self) -> Tensor:
        """The mean in each bin; NaN in an empty one."""
        return self.sums[1] / self.sums[0]

    @property
    def accuracy(self) -> Tensor:
        return self.sums[2] / self.sums[0]

    @property
    def ece(self) -> float:
        """Expected calibration error: the mean gap between confidence and accuracy."""
        return int((self.sums[1] - self.sums[2]).abs().sum()) / int(self.sums[0].sum())
