"""Nearest-neighbour scoring against a few centres that stand for all the normal features."""

from torch import Tensor

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.products import linear
from oddlens.sample import Sample
from oddlens.scores.algebra import project, unit
from oddlens.scores.base import Score, pointwise

# Fewer rows a centre, and the centres are the rows themselves. More only take time.
_LEAST_ROWS, _MOST_ROWS = 8, 64


def spherical_k_means(rows: Tensor, count: int, rounds: int = 6) -> Tensor:
    """`count` unit centres of `rows [N,D]`, starting from the first rows, so these should come in random order."""
    rows = unit(rows)
    centres = rows[:count]
    for _ in range(rounds):
        sums = 1e-3 * centres  # a centre that wins no row stays where it is
        for block in rows.split(1024):
            sums.index_add_(0, linear(block, centres).max(1).indices, block)
        centres = unit(sums)
    return centres


class Prototypes(Score):
    """1 - the largest cosine between h and `count` spherical k-means centres of the normal features."""

    uses_logits = False
    centres: Tensor

    def __init__(self, count: int = 1024) -> None:
        super().__init__()
        if count < 1:
            raise InputError(f"Cannot keep {count} prototypes: give 1 or more.")
        self.count = count
        self.declare("centres")

    def fit(self, sample: Sample) -> None:
        rows = sample.evidence.features[: _MOST_ROWS * self.count]
        # Rounded to half precision, which halves the saved file.
        self.centres = spherical_k_means(rows, min(self.count, max(1, len(rows) // _LEAST_ROWS))).half().float()

    def row_width(self) -> int:
        return len(self.centres)

    @pointwise
    def forward(self, evidence: Evidence) -> Tensor:
        return 1 - project(self.centres, unit(evidence.features)).amax(1)
