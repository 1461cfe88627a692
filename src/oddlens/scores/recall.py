"""The fusion that the study of the high-recall tail chose. docs/neco-study.md gives the method and the figures."""

from oddlens.scores.base import Score, standardized
from oddlens.scores.dropout import HeadDropout
from oddlens.scores.subspace import ViM


def dropout_vim() -> Score:
    """Head dropout finds unknowns that lie between classes, and ViM those that lie off the features' subspace."""
    return 0.5 * standardized(HeadDropout()) + 0.5 * standardized(ViM())
