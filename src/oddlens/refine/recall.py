"""Steps for the last few percent of unknown pixels: those inside an object that look ordinary, and its rim."""

from torch import Tensor
from torch.nn import functional as F

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.refine.base import Refinement
from oddlens.refine.grids import bilinear


def _window_max(maps: Tensor, above: int, below: int, aside: int) -> Tensor:
    """For each cell of `[B,h,w]`, the largest value within these reaches."""
    padded = F.pad(maps[:, None], (aside, aside, above, below), mode="replicate")
    return F.max_pool2d(F.max_pool2d(padded, (above + below + 1, 1), 1), (1, 2 * aside + 1), 1)[:, 0]


class Dilation(Refinement):
    """The largest score within `reach` cells each way, so that an object's oddest part speaks for the rest."""

    def __init__(self, reach: int = 4) -> None:
        super().__init__()
        if not isinstance(reach, int) or reach < 1:
            raise InputError(f"Cannot dilate by {reach} cells: give a whole number from 1.")
        self.reach = reach

    def forward(self, score: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        return _window_max(score, self.reach, self.reach, self.reach)


class GroundPrior(Refinement):
    """Obstacles stand on the ground: adds `weight` times the largest probability of road or pavement beneath a cell.

    It looks `reach` cells down, and a third of that to each side. The class numbers default to Cityscapes'.
    `weight` is in the score's units, so standardise the score. What hangs high above the street is found later.
    """

    def __init__(self, road: int = 0, pavement: int = 1, reach: int = 36, weight: float = 1.5) -> None:
        super().__init__()
        if not all(isinstance(number, int) and number >= 0 for number in (road, pavement, reach)):
            raise InputError("The ground prior needs whole numbers from 0 for road, pavement and reach.")
        self.classes, self.reach, self.weight = sorted({road, pavement}), reach, weight

    def forward(self, score: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        if self.classes[-1] >= evidence.logits.shape[1]:
            raise InputError(
                f"The model has {evidence.logits.shape[1]} classes, so {self.classes[-1]} is not its ground: "
                "give the right numbers, as in ground:road=3,pavement=4."
            )
        ground = evidence.logits.softmax(1)[:, self.classes].sum(1)
        near = _window_max(ground, 0, self.reach, self.reach // 3)
        return score + self.weight * bilinear(near[:, None], score.shape[1:])[:, 0]
