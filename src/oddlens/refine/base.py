"""What a refinement step is."""

from typing import TYPE_CHECKING

from torch import Tensor

from oddlens.evidence import Evidence
from oddlens.parts import Part

if TYPE_CHECKING:
    from oddlens.sample import Sample


class Refinement(Part):
    """Improves a score map by looking across the frame, which a Score, seeing one pixel at a time, cannot.

    Steps are plain torch with no branch on the data, so they export with any batch and frame size.
    """

    def fit(self, sample: "Sample") -> None:
        """Learn from normal data. Most steps need nothing."""

    def forward(self, score: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        """`score [B,h,w]` to `[B,h',w']`. Every grid covers the whole frame.

        `evidence` is on the feature grid, and `image [B,3,H,W]` is RGB in 0..1 at the size of the model's input.
        """
        raise NotImplementedError
