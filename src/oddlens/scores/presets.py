"""What `default` stands for."""

from oddlens.scores.base import Score, standardized
from oddlens.scores.distances import KNN, Mahalanobis
from oddlens.scores.logits import Energy


def default_score(task: str, has_logits: bool) -> Score:
    distance = standardized(Mahalanobis(normalise=True) if task == "pixels" else KNN())
    return 0.5 * distance + 0.5 * standardized(Energy()) if has_logits else distance
