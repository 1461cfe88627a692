"""Losses that shape the known classes, and need no outliers."""

import torch
from torch import Tensor
from torch.nn import functional as F

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.losses.base import Loss, mean_of
from oddlens.sample import Sample
from oddlens.scores.algebra import unit
from oddlens.scores.semantic import Centres, class_means


class IILoss(Loss):
    """The mean squared distance to the own class's batch mean, less the least one between two means.

    From Hassen and Chan (2018). It has no lower bound there; here the embedding has unit length.
    """

    def __init__(self, space: str = "logits") -> None:
        super().__init__()
        self.embedding = Centres(space).embedding

    def of_rows(self, rows: Evidence, labels: Tensor) -> Tensor:
        points = unit(self.embedding(rows))
        means, present = class_means(points, labels, rows.logits.shape[1])
        spread = mean_of((points - means[labels.clamp_min(0)]).square().sum(1), labels >= 0)
        means = means[present]
        if len(means) < 2:
            return spread
        first, second = torch.triu_indices(len(means), len(means), 1, device=means.device)
        return spread - (means[first] - means[second]).square().sum(1).min()


class ClusterFocalLoss(Loss):
    """-alpha (1 - q_y)^gamma log q_y, with q = softmax(scale * cosines to moving-average class centres).

    Our reconstruction of the loss of Joshi, Chalasani and Iyer (2022).
    """

    def __init__(
        self, space: str = "logits", scale: float = 10.0, gamma: float = 2.0, alpha: float = 1.0, momentum: float = 0.9
    ) -> None:
        super().__init__()
        self.centres = Centres(space)
        self.scale, self.gamma, self.alpha, self.momentum = scale, gamma, alpha, momentum

    def start(self, rows: Evidence, labels: Tensor) -> None:
        self.centres.fit(Sample.of(rows, labels))

    def of_rows(self, rows: Evidence, labels: Tensor) -> Tensor:
        if self.training:
            self.centres.follow(rows, labels, self.momentum)
        cosines = self.centres.cosines(rows.map(lambda tensor: tensor.T[None]))[0].T
        surprise = F.cross_entropy(self.scale * cosines, labels.clamp_min(0), reduction="none")
        # The floor keeps the gradient finite when gamma is below 1 and q_y is 1.
        miss = (-(-surprise).expm1()).clamp_min(1e-12)
        return mean_of(self.alpha * miss**self.gamma * surprise, labels >= 0)


class LogitNorm(Loss):
    """Cross-entropy on z / (temperature * |z|), to use in place of the plain one (Wei et al., 2022)."""

    def __init__(self, temperature: float = 0.04) -> None:
        super().__init__()
        if not temperature > 0:
            raise InputError(f"The temperature is {temperature}: it must be above 0.")
        self.temperature = temperature

    def of_rows(self, rows: Evidence, labels: Tensor) -> Tensor:
        surprise = F.cross_entropy(unit(rows.logits) / self.temperature, labels.clamp_min(0), reduction="none")
        return mean_of(surprise, labels >= 0)
