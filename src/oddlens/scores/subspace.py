"""Scores that ask how much of a feature h lies in the normal data's principal subspace."""

import torch
from torch import Tensor

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.sample import Sample
from oddlens.scores.algebra import EPSILON, length, principal_axes, project
from oddlens.scores.base import Score, pointwise, standardized
from oddlens.scores.logits import Energy

_MOST_COMPONENTS = 64
_SCALE_ROWS = 4096  # a mean of this many is within a fraction of a percent


class NECO(Score):
    """-|P(h - mean)| / (|h - mean| + epsilon): equation 1 of Energy-Aware NECO (Zhang et al., 2026), negated.

    P holds `rank` principal components: by default half of the feature width, at most 64.
    """

    uses_logits = False
    mean: Tensor
    basis: Tensor

    def __init__(self, rank: int | None = None) -> None:
        super().__init__()
        self.rank = rank
        self.declare("mean", "basis")

    def fit(self, sample: Sample) -> None:
        self.basis, _ = principal_axes(sample.covariance, self.rank, _MOST_COMPONENTS)
        self.mean = sample.mean.float()[:, None]

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        return -self._ratio(evidence.features - self.mean)

    def _ratio(self, centred: Tensor) -> Tensor:
        """It may overwrite `centred`."""
        inside = length(project(self.basis, centred), spare=True)
        return inside / (length(centred, spare=True) + EPSILON)


def hybrid(alpha: float = 0.6, temperature: float = 1.0, rank: int | None = None) -> Score:
    """Energy-Aware NECO, equations 3 to 6."""
    if not 0 <= alpha <= 1:
        raise InputError(f"Alpha is {alpha}: it must lie between 0 and 1.")
    return alpha * standardized(NECO(rank)) + (1 - alpha) * standardized(Energy(temperature))


class OriginalNECO(NECO):
    """The same ratio on per-dimension standardised h (Ben Ammar et al., 2024).

    Its authors multiply by the largest logit for transformers: set `times_max_logit` for that.
    """

    deviation: Tensor

    def __init__(self, rank: int | None = None, times_max_logit: bool = False) -> None:
        super().__init__(rank)
        self.uses_logits = times_max_logit
        self.declare("deviation")

    def fit(self, sample: Sample) -> None:
        deviation = sample.covariance.diagonal().sqrt()
        deviation = deviation.where(deviation > 1e-6 * deviation.max(), 1.0)  # dead channels keep their scale
        self.basis, _ = principal_axes(sample.covariance / deviation.outer(deviation), self.rank, _MOST_COMPONENTS)
        self.mean, self.deviation = sample.mean.float()[:, None], deviation.float()[:, None]

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        ratio = self._ratio((evidence.features - self.mean) / self.deviation)
        return -ratio * evidence.logits.amax(1) if self.uses_logits else -ratio


class ViM(Score):
    """a |the part of h - o outside the principal subspace| - log sum exp z (Wang et al., 2022).

    o = -pinv(W) b, and a is the mean largest logit over the mean residual. `rank` defaults to half of the width.
    """

    origin: Tensor
    residual: Tensor

    def __init__(self, rank: int | None = None) -> None:
        super().__init__()
        self.rank = rank
        self.energy = Energy()
        self.declare("origin", "residual")

    def fit(self, sample: Sample) -> None:
        logits = self.logits_of(sample.in_any_order()[0])
        weight, bias = sample.head
        origin = -torch.linalg.pinv(weight, rtol=1e-5) @ bias
        offset = sample.mean - origin
        _, residual = principal_axes(sample.covariance + offset.outer(offset), self.rank)
        self.origin = origin.float()[:, None]
        blocks = sample.part(slice(_SCALE_ROWS)).features.split(1024)
        lengths = torch.cat([length(project(residual, block.T[None] - self.origin))[0] for block in blocks])
        # The absolute value keeps the sign rule for a model whose largest logits are negative.
        self.residual = residual * (logits.amax(1).mean() / lengths.mean()).abs()

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        return length(project(self.residual, evidence.features - self.origin), spare=True) + self.energy(evidence)
