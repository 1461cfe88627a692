"""Spatial refinement of score maps. `STEPS` holds the names that may follow a score's, as in `hybrid+gaussian`."""

from collections.abc import Callable

from oddlens.refine.base import Refinement
from oddlens.refine.blur import AveragePool, GaussianSmoothing

STEPS: dict[str, Callable[[], Refinement]] = {"average": AveragePool, "gaussian": GaussianSmoothing}

__all__ = ["STEPS", "AveragePool", "GaussianSmoothing", "Refinement"]
