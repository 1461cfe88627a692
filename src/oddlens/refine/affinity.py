"""Smoothing over the parts of a frame that look alike, however far apart they are."""

import torch
from torch import Tensor
from torch.nn import functional as F

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.products import linear
from oddlens.refine.base import Refinement
from oddlens.refine.grids import area_mean, at_most, bilinear


def cosines(features: Tensor) -> Tensor:
    """Between all cells of `[B,D,h,w]`, as `[B,P,P]`."""
    cells = F.normalize(features.flatten(2).mT, dim=2)
    if torch.compiler.is_exporting() or not cells.is_cpu:
        return cells @ cells.mT
    frames = [linear(frame, frame)[None] for frame in cells.contiguous()]
    return frames[0] if len(frames) == 1 else torch.cat(frames)


class FeatureSmoothing(Refinement):
    """`rounds` of averaging over the frame's cells, with weights softmax(cosine of their features / `temperature`).

    A grid with more than `side` cells a side is averaged down to that, and receives the change that was made there.
    """

    def __init__(self, temperature: float = 0.08, rounds: int = 2, side: int = 48) -> None:
        super().__init__()
        if not (temperature > 0 and rounds >= 1 and side >= 1):
            raise InputError("Feature smoothing needs a temperature, rounds and a side above 0.")
        self.temperature, self.rounds, self.side = temperature, rounds, side

    def forward(self, score: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        size = at_most(evidence.features, self.side)
        weights = (cosines(area_mean(evidence.features, size)) / self.temperature).softmax(2)
        coarse = area_mean(score[:, None], size)
        smooth = coarse.flatten(2).mT
        for _ in range(self.rounds):
            smooth = weights @ smooth
        return score + bilinear(smooth.reshape(coarse.shape) - coarse, score.shape[1:])[:, 0]
