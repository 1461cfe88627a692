"""Scores that measure how far a feature h is from the normal ones."""

import torch
from torch import Tensor

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.moments import column_mean, covariance, group_offsets, whitening
from oddlens.sample import Sample
from oddlens.scores.algebra import project, unit
from oddlens.scores.base import Score, pointwise
from oddlens.scores.neighbours import largest_cosines, screened_cosines, worth_screening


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
        rows, labels = sample.in_any_order()
        if self.normalise:
            features = unit(rows.features)
            mean = column_mean(features)
            total = covariance(features, mean)
        else:
            features, mean, total = rows.features, sample.mean, sample.covariance
        _, groups, counts = labels.unique(return_inverse=True, return_counts=True)
        centres = group_offsets(features, mean, groups, counts)
        # The floor keeps dead and duplicated channels, and directions that few rows never reached, finite.
        floor = max(1e-6 * float(total.diagonal().mean()), 1e-20)
        matrix = whitening(total - centres.T * (counts.double() / len(features)) @ centres, floor)
        self.mean, self.whitening = mean.float()[:, None], matrix.float().contiguous()
        self.centres = (centres @ matrix.T).float()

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
        size = self.bank or (4096 if sample.of_pixels else 50_000)
        # Their order does not matter if all rows stay.
        neighbours = (sample.in_any_order()[0] if size >= len(sample) else sample.part(slice(-size, None))).features
        if not 0 < self.k < len(neighbours):
            raise InputError(f"k is {self.k} with {len(neighbours)} neighbours: lower k, or fit on more images.")
        lengths = torch.linalg.vector_norm(neighbours, dim=1, keepdim=True).clamp_min(1e-15)
        self.neighbours = torch.from_numpy(neighbours.numpy() / lengths.numpy())  # NumPy's new arrays fill faster

    def normal_scores(self, sample: Sample, rows: int | None = None) -> Tensor:
        """A row in the bank would be its own neighbour, so there the next one counts."""
        features = sample.part(slice(rows)).features
        outside = len(sample) - len(self.neighbours)
        return _chord(torch.cat([self._kth(features[:outside], self.k), self._kth(features[outside:], self.k + 1)]))

    def _kth(self, rows: Tensor, k: int) -> Tensor:
        if worth_screening(rows, self.neighbours, k):
            return screened_cosines(unit(rows), self.neighbours, k)[:, -1]
        parts = (largest_cosines(unit(part.T[None]), self.neighbours, k) for part in rows.split(512))
        return torch.cat([part[0, :, -1] for part in parts])

    def row_width(self) -> int:
        return len(self.neighbours)

    def forward(self, evidence: Evidence) -> Tensor:
        self.require_fitted()
        features, k = evidence.features, self.k + self.skip_self
        if not worth_screening(features, self.neighbours, k):
            return self._in_tiles(evidence)
        rows = unit(evidence.rows().features.float())
        return self._distance(screened_cosines(rows, self.neighbours, k)).view_as(features[:, 0])

    @pointwise
    def _in_tiles(self, evidence: Evidence) -> Tensor:
        return self._distance(largest_cosines(unit(evidence.features), self.neighbours, self.k + self.skip_self))

    def _distance(self, cosines: Tensor) -> Tensor:
        if self.skip_self:
            return _chord(cosines[..., -1].where(cosines[..., 0] > 1 - 1e-5, cosines[..., -2]))
        return _chord(cosines[..., -1])


def _chord(cosine: Tensor) -> Tensor:
    return (2 - 2 * cosine).clamp_min(1e-12).sqrt()
