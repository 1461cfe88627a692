"""Smoothing that looks at the score map alone."""

import torch
from torch import Tensor
from torch.nn import functional as F

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.refine.base import Refinement
from oddlens.refine.grids import area_mean, at_most


def blur(maps: Tensor, taps: Tensor) -> Tensor:
    """Filter `[B,h,w]` with `taps` along both axes. Borders average over the cells that exist."""

    def spread(planes: Tensor) -> Tensor:
        reach = len(taps) // 2
        planes = F.conv2d(planes[:, None], taps[None, None, None, :], padding=(0, reach))
        return F.conv2d(planes, taps[None, None, :, None], padding=(reach, 0))[:, 0]

    return spread(maps) / spread(torch.ones_like(maps[:1]))


class AveragePool(Refinement):
    """The mean over a square of `size` cells (Zhang, Huang and Cao, 2026)."""

    def __init__(self, size: int = 5) -> None:
        super().__init__()
        if size < 1 or size % 2 == 0:
            raise InputError(f"A window of {size} cells has no centre: give an odd size.")
        self.size = size

    def forward(self, score: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        return blur(score, score.new_ones(self.size))


class Coarsening(Refinement):
    """Averages a map down to at most `side` cells a side. A fine decoder has spikes along its class borders."""

    def __init__(self, side: int = 64) -> None:
        super().__init__()
        if not isinstance(side, int) or side < 1:
            raise InputError(f"Cannot keep {side} cells a side: give a whole number from 1.")
        self.side = side

    def forward(self, score: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        return area_mean(score[:, None], at_most(score, self.side))[:, 0]


class GaussianSmoothing(Refinement):
    """A Gaussian filter of `sigma` cells, cut at three sigmas (Zhang, Huang and Cao, 2026)."""

    def __init__(self, sigma: float = 2.0) -> None:
        super().__init__()
        if sigma <= 0:
            raise InputError(f"Cannot smooth with sigma {sigma}: give a positive number.")
        self.sigma = sigma

    def forward(self, score: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        reach = int(3 * self.sigma + 0.5)
        offsets = torch.arange(-reach, reach + 1, device=score.device, dtype=score.dtype)
        return blur(score, torch.exp(-0.5 * (offsets / self.sigma) ** 2))
