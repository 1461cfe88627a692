"""The head-only ensemble that the Energy-Aware NECO paper proposes as future work."""

import math

import torch
from torch import Tensor

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.sample import Sample
from oddlens.scores.algebra import project
from oddlens.scores.base import Score, pointwise
from oddlens.scores.logits import entropy


class HeadDropout(Score):
    """The entropy of the mean prediction of `members` last layers, each with its own fixed dropout mask on h."""

    changes: Tensor

    def __init__(self, members: int = 8, rate: float = 0.25, seed: int = 0) -> None:
        super().__init__()
        if members < 1 or not 0 <= rate < 1:
            raise InputError(f"Head dropout has {members} members at rate {rate}: use 1 or more, and a rate below 1.")
        self.members, self.rate, self.seed = members, rate, seed
        self.declare("changes")

    def fit(self, sample: Sample) -> None:
        self.logits_of(sample.evidence)
        weight, _ = sample.head
        draws = torch.rand(self.members, 1, weight.shape[1], generator=torch.Generator().manual_seed(self.seed))
        # What each mask adds to the logits, so that all members cost one matrix product.
        self.changes = (weight * ((draws >= self.rate) / (1 - self.rate) - 1)).flatten(0, 1).float()

    def row_width(self) -> int:
        return len(self.changes)

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        logits = evidence.logits[:, None] + project(self.changes, evidence.features).unflatten(1, (self.members, -1))
        return entropy((logits.softmax(2).sum(1) + 1e-30).log() - math.log(self.members))
