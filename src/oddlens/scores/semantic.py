"""Semantic energy and multi-layer energy (Joshi, Chalasani and Iyer, 2022).

The formulas are our reconstruction from the paper's prose. See docs/semantic-energy.md.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from oddlens.errors import InputError, unknown_name
from oddlens.evidence import Evidence
from oddlens.sample import Sample
from oddlens.scores.algebra import project, unit
from oddlens.scores.base import Score, Weighted, pointwise, standardized
from oddlens.scores.distances import Mahalanobis
from oddlens.scores.logits import Energy

SPACES = ("logits", "features")


def class_means(rows: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Each class's mean row, zero for a class with none, and whether it has any. Negative labels stay out."""
    if len(labels) and labels.max() >= classes:
        raise InputError(f"Label {int(labels.max())} is beyond the model's {classes} classes: number them from 0.")
    rows, labels = rows[labels >= 0], labels[labels >= 0]
    counts = labels.bincount(minlength=classes)
    sums = rows.new_zeros(classes, rows.shape[1]).index_add(0, labels, rows)
    return sums / counts.clamp_min(1)[:, None], counts > 0


def moved_means(means: Tensor, rows: Tensor, labels: Tensor, momentum: float) -> Tensor:
    """One step of the moving average, for the classes in this batch. A class seen for the first time jumps."""
    latest, present = class_means(rows, labels, len(means))
    return latest.lerp(means, momentum * means.any(1, keepdim=True).float()).where(present[:, None], means)


class Centres(Score):
    """Minus the largest cosine to a class centre: the mean of that class's logits, or of its features."""

    centres: Tensor

    def __init__(self, space: str = "logits") -> None:
        super().__init__()
        if space not in SPACES:
            raise unknown_name("space", space, SPACES)
        self.space = space
        self.uses_features = space == "features"
        self.declare("centres")

    def embedding(self, evidence: Evidence) -> Tensor:
        return evidence.logits if self.space == "logits" else evidence.features

    def fit(self, sample: Sample) -> None:
        classes = self.logits_of(sample.evidence).shape[1]
        self.centres = class_means(self.embedding(sample.evidence), sample.labels, classes)[0]

    @torch.no_grad()
    def follow(self, rows: Evidence, labels: Tensor, momentum: float) -> None:
        self.centres = moved_means(self.centres, self.embedding(rows), labels, momentum)

    def cosines(self, evidence: Evidence) -> Tensor:
        """`[B,K,P]` from evidence `[B,D,P]`."""
        return project(unit(self.centres), unit(self.embedding(evidence)))

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        return -self.cosines(evidence).amax(1)


class SemanticEnergy(Centres):
    """-T log sum_k exp(s_k z_k / T), where s_k is the cosine to the centre of class k.

    `clamp` sets negative cosines to 0. Without it, a negative cosine times a negative logit counts as support.
    """

    def __init__(self, space: str = "logits", clamp: bool = True, temperature: float = 1.0) -> None:
        super().__init__(space)
        self.clamp = clamp
        self.energy = Energy(temperature)

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        cosines = self.cosines(evidence)
        weighted = evidence.logits * (cosines.relu() if self.clamp else cosines)
        return self.energy(Evidence(weighted, weighted))


class OnLayer(Score):
    """`score` with the channels of `Evidence.layers[index]` as both its features and its logits."""

    uses_layers = True

    def __init__(self, score: Score, index: int) -> None:
        super().__init__()
        self.score, self.index = score, index

    def _view(self, evidence: Evidence) -> Evidence:
        if not -len(evidence.layers) <= self.index < len(evidence.layers):
            raise InputError(
                f"This score reads layer {self.index}, and the model shows {len(evidence.layers)} layers: "
                "use a model whose Evidence has more `layers`, or a score that reads fewer."
            )
        return Evidence(evidence.layers[self.index], evidence.layers[self.index])

    def _sample(self, sample: Sample) -> Sample:
        return Sample.of(self._view(sample.evidence), sample.labels)

    def fit(self, sample: Sample) -> None:
        self.score.fit(self._sample(sample))

    def normal_scores(self, sample: Sample, rows: int | None = None) -> Tensor:
        return self.score.normal_scores(self._sample(sample), rows)

    def forward(self, evidence: Evidence) -> Tensor:
        return self.score(self._view(evidence))


def _over_layers(make: Callable[[], Score], layers: int, weight: float) -> Weighted:
    """`weight` times the mean of a standardised score over the last `layers` blocks."""
    if layers < 1:
        raise InputError(f"A score cannot read {layers} layers: give 1 or more.")
    return Weighted([standardized(OnLayer(make(), index)) for index in range(-layers, 0)], [weight / layers] * layers)


class MultiLayerEnergy(Score):
    """`score` plus the mean standardised energy of the last `layers` blocks' pooled channels.

    That mean counts `weight` standard deviations of `score`, so the sum keeps the units of an energy.
    """

    deviation: Tensor

    def __init__(self, score: Score | None = None, layers: int = 3, weight: float = 0.5) -> None:
        super().__init__()
        self.score = SemanticEnergy() if score is None else score
        self.earlier = _over_layers(Energy, layers, weight)
        self.declare("deviation")

    @torch.no_grad()
    def fit(self, sample: Sample) -> None:
        self.score.fit(sample)
        self.earlier.fit(sample)
        self.deviation = self.score.normal_scores(sample).std()

    def forward(self, evidence: Evidence) -> Tensor:
        self.require_fitted()
        return self.score(evidence) + self.deviation * self.earlier(evidence)


def semantic_fusion(layers: int = 3, weight: float = 1.0) -> Score:
    """Multi-layer energy plus `weight` times the mean normalised Mahalanobis distance in the last `layers` blocks.

    Every term is standardised. This is our addition, not the paper's.
    """
    return standardized(MultiLayerEnergy()) + _over_layers(lambda: Mahalanobis(normalise=True), layers, weight)
