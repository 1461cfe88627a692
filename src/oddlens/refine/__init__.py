"""Spatial refinement of score maps. `STEPS` holds the names that may follow a score's, as in `hybrid+gaussian`."""

from collections.abc import Callable

from oddlens.refine.affinity import FeatureSmoothing
from oddlens.refine.base import Refinement
from oddlens.refine.blur import AveragePool, Coarsening, GaussianSmoothing
from oddlens.refine.context import Context
from oddlens.refine.edges import CompactCRF, GuidedUpsampling
from oddlens.refine.matting import Matting
from oddlens.refine.recall import Dilation, GroundPrior

STEPS: dict[str, Callable[[], Refinement]] = {
    "average": AveragePool,
    "coarse": Coarsening,
    "gaussian": GaussianSmoothing,
    "crf": CompactCRF,
    "affinity": FeatureSmoothing,
    "guided": GuidedUpsampling,
    "dilate": Dilation,
    "ground": GroundPrior,
}

__all__ = [
    "STEPS",
    "AveragePool",
    "Coarsening",
    "CompactCRF",
    "Context",
    "Dilation",
    "FeatureSmoothing",
    "GaussianSmoothing",
    "GroundPrior",
    "GuidedUpsampling",
    "Matting",
    "Refinement",
]
