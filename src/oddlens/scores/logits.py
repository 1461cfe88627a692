"""Scores that read only the logits z, with p = softmax(z)."""

import math

import torch
from torch import Tensor

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.sample import Sample
from oddlens.scores.algebra import channel_sum
from oddlens.scores.base import Score, pointwise


class LogitScore(Score):
    uses_features = False


def entropy(log_probabilities: Tensor) -> Tensor:
    """Of distributions along axis 1."""
    return -(log_probabilities.exp() * log_probabilities).sum(1)


class Energy(LogitScore):
    """-T log sum exp(z / T) (Liu et al., 2020): equation 2 of Energy-Aware NECO, negated."""

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        if not temperature > 0:
            raise InputError(f"The temperature is {temperature}: it must be above 0.")
        self.temperature = temperature

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        logits = evidence.logits if self.temperature == 1 else evidence.logits / self.temperature
        if logits.is_cpu and not torch.compiler.is_exporting():
            # Unless exp overflows or vanishes, no row needs shifting by its largest. exp2 is four times as fast.
            totals = channel_sum((logits * math.log2(math.e)).exp2_())
            least, most = totals.detach().aminmax()
            if least > 1e-26 and most < 1e26:
                return -self.temperature * totals.log()
        top = logits.detach().amax(1, keepdim=True)
        return -self.temperature * (channel_sum((logits - top).exp_()).log() + top[:, 0])


class MSP(LogitScore):
    """log((1 - max p) / max p): the order of -max p (Hendrycks and Gimpel, 2017), without its ties near 1."""

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        top, winner = evidence.logits.max(1, keepdim=True)
        return (evidence.logits - top).scatter(1, winner, -1e30).logsumexp(1)


class MaxLogit(LogitScore):
    """-max z (Hendrycks et al., 2022)."""

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        return -evidence.logits.amax(1)


class Entropy(LogitScore):
    """-sum p log p."""

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        return entropy(evidence.logits.log_softmax(1))


class SML(LogitScore):
    """-(max z - mean) / deviation, with the predicted class's own statistics (Jung et al., 2021)."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.declare("mean", "deviation")

    def fit(self, sample: Sample) -> None:
        logits = self.logits_of(sample.evidence)
        top, winner = logits.double().max(1)
        # A class that normal data hardly shows takes the statistics of all classes.
        groups = [top[winner == label] for label in range(logits.shape[1])]
        groups = [group if len(group.unique()) > 1 else top for group in groups]
        self.mean = torch.stack([group.mean() for group in groups]).float()
        self.deviation = torch.stack([group.std(correction=0) for group in groups]).float().clamp_min(1e-6)

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        top, winner = evidence.logits.max(1)
        return (self.mean[winner] - top) / self.deviation[winner]


class RbA(LogitScore):
    """Rejected by all: -sum tanh(z), for the per-class votes of a mask model (Nayal et al., 2023)."""

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        return -evidence.logits.tanh().sum(1)
