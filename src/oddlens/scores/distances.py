"""Scores that measure how far a feature h is from the normal ones."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.moments import column_mean, moments
from oddlens.sample import Sample
from oddlens.scores.algebra import project, unit
from oddlens.scores.base import Score, pointwise

_BANK_PART = 12_800  # a tile's cosines to this many neighbours are small enough for the allocator to reuse


class Mahalanobis(Score):
    """The least distance to a class mean under the pooled covariance (Lee et al., 2018).

    With `normalise`, h is scaled to unit length first (Müller and Hein, 2025).
    """

    uses_logits = False
    mean: Tensor
    whitening: Tensor
    centres: Tensor

    def __init__(self, normalise: bool = False) -> None:
        super().__init__()
        self.normalise = normalise
        self.declare("mean", "whitening", "centres")

    def fit(self, sample: Sample) -> None:
        features = sample.evidence.features
        if self.normalise:
            features = unit(features)
            mean = column_mean(features)
            total, _ = moments(features, mean)
        else:
            mean, total = sample.mean, sample.covariance
        _, groups, counts = sample.labels.unique(return_inverse=True, return_counts=True)
        centres = mean.new_zeros(len(counts), len(mean))
        for block, members in zip(features.split(4096), groups.split(4096), strict=True):
            centres += torch.zeros_like(centres).float().index_add_(0, members, block - mean.float())
        centres /= counts[:, None]
        variances, axes = torch.linalg.eigh(total - centres.T * (counts.double() / len(features)) @ centres)
        # The floor keeps dead and duplicated channels, and directions that few rows never reached, finite.
        floor = max(1e-6 * float(total.diagonal().mean()), 1e-20)
        whitening = axes.T / variances.clamp_min(floor).sqrt()[:, None]
        self.mean, self.whitening = mean.float()[:, None], whitening.float().contiguous()
        self.centres = (centres @ whitening.T).float()

    def row_width(self) -> int:
        return len(self.centres)

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        features = unit(evidence.features) if self.normalise else evidence.features
        white = project(self.whitening, features - self.mean)
        nearest = (self.centres.square().sum(1, keepdim=True) - 2 * project(self.centres, white)).amin(1)
        return ((white * white).sum(1) + nearest).clamp_min(1e-12).sqrt()


class KNN(Score):
    """The distance to the k-th nearest normal feature, all at unit length (Sun et al., 2022).

    `bank` bounds how many are kept: by default 50,000 of images or boxes, and 4,096 of pixels. With `skip_self`, a
    neighbour that equals h does not count, so that frames from the fit score as fresh ones would.
    """

    uses_logits = False
    neighbours: Tensor

    def __init__(self, k: int = 1, bank: int | None = None, skip_self: bool = False) -> None:
        super().__init__()
        self.k, self.bank, self.skip_self = k, bank, skip_self
        self.declare("neighbours")

    def fit(self, sample: Sample) -> None:
        neighbours = sample.evidence.features[-(self.bank or (4096 if sample.of_pixels else 50_000)) :]
        if not 0 < self.k < len(neighbours):
            raise InputError(f"k is {self.k} with {len(neighbours)} neighbours: lower k, or fit on more images.")
        lengths = torch.linalg.vector_norm(neighbours, dim=1, keepdim=True).clamp_min(1e-15)
        self.neighbours = torch.from_numpy(neighbours.numpy() / lengths.numpy())  # NumPy's new arrays fill faster

    def normal_scores(self, sample: Sample, rows: int | None = None) -> Tensor:
        """A row in the bank would be its own neighbour, so there the next one counts."""
        features = sample.evidence.features[:rows]
        outside = len(sample) - len(self.neighbours)
        parts = [(features[:outside], self.k), (features[outside:], self.k + 1)]
        return torch.cat(
            [_chord(self._nearest(block.T[None], k)[0, -1]) for part, k in parts for block in part.split(512)]
        )

    def row_width(self) -> int:
        return len(self.neighbours)

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        cosines = self._nearest(evidence.features, self.k + self.skip_self)
        if self.skip_self:
            return _chord(cosines[:, -1].where(cosines[:, 0] > 1 - 1e-5, cosines[:, -2]))
        return _chord(cosines[:, -1])

    def _nearest(self, features: Tensor, k: int) -> Tensor:
        """The k largest cosines, in falling order."""
        features = unit(features)
        groups = 64 * math.ceil(math.sqrt(k * len(self.neighbours)) / 64)  # `amax` is fast on multiples of 64
        parts = (project(part, features).mT for part in self.neighbours.split(groups * max(1, _BANK_PART // groups)))
        if k == 1:
            return torch.stack([part.amax(2) for part in parts]).amax(0)[:, None]
        # The k largest lie in the k groups with the largest maxima, and only those are sorted.
        grouped = [_in_groups(part, groups) for part in parts]
        best = torch.stack([part.amax(2) for part in grouped]).amax(0).topk(k, sorted=False).indices[:, :, None]
        chosen = [part.gather(3, best.expand(-1, -1, part.shape[2], -1)).flatten(2) for part in grouped]
        return torch.cat(chosen, 2).topk(k).values.mT


def _in_groups(cosines: Tensor, groups: int) -> Tensor:
    missing = -cosines.shape[2] % groups
    return (F.pad(cosines, (0, missing), value=-2.0) if missing else cosines).unflatten(2, (-1, groups))


def _chord(cosine: Tensor) -> Tensor:
    return (2 - 2 * cosine).clamp_min(1e-12).sqrt()
