"""Measuring monitors, and the baselines beside them, on labelled data."""

from oddlens.evaluation.baselines import ODIN, Baseline, Ensemble, MCDropout
from oddlens.evaluation.run import evaluate, with_scores
from oddlens.evaluation.smiyc import write_submission
from oddlens.evaluation.summary import Evaluation
from oddlens.evaluation.temperature import fit_temperatures

__all__ = [
    "ODIN",
    "Baseline",
    "Ensemble",
    "Evaluation",
    "MCDropout",
    "evaluate",
    "fit_temperatures",
    "with_scores",
    "write_submission",
]
