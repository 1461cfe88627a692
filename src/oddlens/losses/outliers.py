"""Losses that push outliers, real or synthesised, away from the normal data."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oddlens.errors import InputError
from oddlens.evidence import UNKNOWN, Evidence
from oddlens.losses.base import Loss, mean_of
from oddlens.sample import Sample
from oddlens.scores.base import Score
from oddlens.scores.logits import Energy
from oddlens.scores.semantic import MultiLayerEnergy, SemanticEnergy, class_means, moved_means

# Margins well apart did far better than the medians on held-out outliers.
QUANTILES = (0.1, 0.95)


class EnergyHinge(Loss):
    """mean_normal relu(E - m_in)^2 + mean_outliers relu(m_out - E)^2 (Liu et al., 2020).

    `margins` are (m_in, m_out). By default they are `quantiles` of the starting model's energy on normal data
    and on outliers. `score` puts any Score in the place of E.
    """

    needs_outliers = True
    margins: Tensor

    def __init__(
        self,
        margins: tuple[float, float] | None = None,
        quantiles: tuple[float, float] = QUANTILES,
        score: Score | None = None,
    ) -> None:
        super().__init__()
        if len(quantiles) != 2 or not all(0 <= share <= 1 for share in quantiles):
            raise InputError(f"The quantiles are {quantiles}: give two numbers from 0 to 1.")
        if margins is not None and (len(margins) != 2 or not margins[0] <= margins[1]):
            raise InputError(f"The margins are {margins}: give two energies, the normal data's lower one first.")
        self.quantiles = quantiles if margins is None else None
        self.score = Energy() if score is None else score
        self.register_buffer("margins", torch.tensor(margins or (0, 0), dtype=torch.float32))

    def start(self, rows: Evidence, labels: Tensor) -> None:
        self.score.fit(Sample.of(rows, labels))
        if self.quantiles is None:
            return
        if not (labels == UNKNOWN).any():
            raise InputError("No outliers to set the margins from: label some rows UNKNOWN, or give `margins`.")
        energy = self.score.to(labels.device)(rows)
        normal, outlying = energy[labels >= 0], energy[labels == UNKNOWN]
        self.margins = torch.stack([normal.quantile(self.quantiles[0]), outlying.quantile(self.quantiles[1])])

    def of_rows(self, rows: Evidence, labels: Tensor) -> Tensor:
        energy, normal = self.score(rows), labels >= 0
        too_high, too_low = (energy - self.margins[0]).relu(), (self.margins[1] - energy).relu()
        return mean_of(too_high.square(), normal) + mean_of(too_low.square(), ~normal)


class SemanticHinge(EnergyHinge):
    """The hinge on semantic energy, whose class centres follow each batch by a moving average.

    With `layers`, the hinge is on multi-layer energy, and trains those layers too.
    """

    def __init__(
        self,
        margins: tuple[float, float] | None = None,
        quantiles: tuple[float, float] = QUANTILES,
        space: str = "logits",
        clamp: bool = True,
        momentum: float = 0.9,
        layers: int = 0,
        layer_weight: float = 0.5,
    ) -> None:
        semantic = SemanticEnergy(space, clamp)
        super().__init__(margins, quantiles, MultiLayerEnergy(semantic, layers, layer_weight) if layers else semantic)
        self._follow = functools.partial(semantic.follow, momentum=momentum)

    def of_rows(self, rows: Evidence, labels: Tensor) -> Tensor:
        if self.training:
            self._follow(rows, labels)
        return super().of_rows(rows, labels)


class OutlierExposure(Loss):
    """Cross-entropy from the uniform distribution, on outliers (Hendrycks et al., 2019)."""

    needs_outliers = True

    def of_rows(self, rows: Evidence, labels: Tensor) -> Tensor:
        return mean_of(-rows.logits.log_softmax(1).mean(1), labels == UNKNOWN)


class VirtualOutliers(Loss):
    """Virtual outlier synthesis (Du et al., 2022): it needs no outlier data.

    Each class is a Gaussian over the features, with one pooled covariance; both follow the batches by a moving
    average. The `count` least likely of `candidates` draws go through `head`, which maps features `[N,D]` to logits,
    and a logistic regression on the energy must tell them from real rows. Give its two parameters to the optimiser.
    """

    means: Tensor
    covariance: Tensor
    typical_energy: Tensor

    def __init__(
        self, head: Callable[[Tensor], Tensor], count: int = 64, candidates: int = 2048, momentum: float = 0.9
    ) -> None:
        super().__init__()
        if not 0 < count <= candidates:
            raise InputError(f"Cannot keep {count} of {candidates} candidates: keep at least 1, and at most all.")
        # Wrapped, so that the model's head does not become part of this module's parameters and state.
        self.head = functools.partial(head)
        self.count, self.candidates, self.momentum = count, candidates, momentum
        self.energy = Energy()
        self.slope, self.offset = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(()))
        for name in ("means", "covariance", "typical_energy"):
            self.register_buffer(name, torch.empty(0))

    def start(self, rows: Evidence, labels: Tensor) -> None:
        normal = Sample.of(rows, labels)
        self.typical_energy = self.energy(normal.evidence).median()
        self.means = class_means(normal.evidence.features, normal.labels, rows.logits.shape[1])[0]
        self.covariance = self._scatter(normal.evidence.features, normal.labels)

    def _scatter(self, features: Tensor, labels: Tensor) -> Tensor:
        residuals = features - self.means[labels]
        return residuals.T @ residuals / len(features)

    @torch.no_grad()
    def _follow(self, features: Tensor, labels: Tensor) -> None:
        self.means = moved_means(self.means, features, labels, self.momentum)
        self.covariance = self._scatter(features, labels).lerp(self.covariance, self.momentum)

    @torch.no_grad()
    def synthesise(self) -> Tensor:
        """`[count,D]` features from the tails of the classes that have been seen."""
        width, device = len(self.covariance), self.covariance.device
        noise = torch.randn(self.candidates, width, device=device)
        # A Gaussian's least likely draws are those whose white noise is longest.
        noise = noise[noise.norm(dim=1).topk(self.count).indices]
        ridge = (1e-4 * self.covariance.diagonal().mean() + 1e-12) * torch.eye(width, device=device)
        classes = self.means.any(1).float().multinomial(self.count, replacement=True)
        return self.means[classes] + noise @ torch.linalg.cholesky(self.covariance + ridge).T

    def of_rows(self, rows: Evidence, labels: Tensor) -> Tensor:
        normal = labels >= 0
        if self.training and normal.any():
            self._follow(rows.features[normal], labels[normal])
        features = self.synthesise()
        real, virtual = (
            self.slope * (self.energy(evidence) - self.typical_energy) + self.offset
            for evidence in (rows, Evidence(features, self.head(features)))
        )
        return mean_of(F.softplus(real), normal) + F.softplus(-virtual).mean()
