"""oddlens shows where a vision model is looking at something it does not know."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oddlens import losses, metrics, refine, scores
    from oddlens.errors import OddlensError
    from oddlens.evidence import Evidence
    from oddlens.loading import load
    from oddlens.monitor import Monitor
    from oddlens.preprocess import Preprocess
    from oddlens.result import Result
    from oddlens.sample import Sample
    from oddlens.scanning import scan
    from oddlens.scores import Score

__version__ = "0.1.0"
__all__ = [
    "Evidence",
    "Monitor",
    "OddlensError",
    "Preprocess",
    "Result",
    "Sample",
    "Score",
    "load",
    "losses",
    "metrics",
    "refine",
    "scan",
    "scores",
]
_HOMES = {
    "Evidence": "evidence",
    "Monitor": "monitor",
    "OddlensError": "errors",
    "Preprocess": "preprocess",
    "Result": "result",
    "Sample": "sample",
    "Score": "scores",
    "load": "loading",
    "scan": "scanning",
}


def __getattr__(name: str) -> Any:
    # Names resolve on first use, so that `oddlens --help` never waits for torch.
    if name in _HOMES:
        return getattr(importlib.import_module(f"oddlens.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"oddlens.{name}")
    raise AttributeError(f"module 'oddlens' has no attribute {name!r}")
