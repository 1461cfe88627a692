"""The four measures of neural collapse (Papyan, Han and Donoho, 2020). Each is 0 when collapse is complete."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from oddlens.errors import InputError


@dataclass(frozen=True)
class Collapse:
    """NECO assumes that features gather at their class means, so it suits a model whose `nc1` and `nc4` are small."""

    nc1: float
    """Scatter within classes, relative to that between them: trace(S_W pinv(S_B)) / K."""
    nc2_norms: float
    """The standard deviation of the centred means' lengths, over their mean."""
    nc2_angles: float
    """The mean distance of the cosines between centred means from -1 / (K - 1)."""
    nc3: float
    """The squared distance between the last layer's weights and the centred means, both of unit norm."""
    nc4: float
    """How often the model disagrees with the nearest class mean."""


def neural_collapse(features: Tensor, logits: Tensor, labels: Tensor) -> Collapse:
    """From rows `[N,D]`, `[N,C]` and `[N]`. The last layer's weights are recovered from them by least squares."""
    features, logits = features.cpu().double(), logits.cpu().double()
    classes, places = labels.cpu().unique(return_inverse=True)
    count = len(classes)
    if count < 2 or classes[0] < 0:
        raise InputError("Neural collapse needs rows of two or more known classes: drop void and unknown rows.")
    members = F.one_hot(places).double()
    means = members.T @ features / members.sum(0)[:, None]
    centred, residuals = means - means.mean(0), features - means[places]
    within, between = residuals.T @ residuals / len(features), centred.T @ centred / count
    lengths, directions = centred.norm(dim=1), F.normalize(centred)
    cosines = (directions @ directions.T)[~torch.eye(count, dtype=torch.bool)]
    spread = features - features.mean(0)
    weights = (_inverse(spread.T @ spread) @ (spread.T @ logits[:, classes])).T
    return Collapse(
        nc1=float((within @ _inverse(between)).trace() / count),
        nc2_norms=float(lengths.std(correction=0) / lengths.mean()),
        nc2_angles=float((cosines + 1 / (count - 1)).abs().mean()),
        nc3=float((F.normalize(weights.flatten(), dim=0) - F.normalize(centred.flatten(), dim=0)).square().sum()),
        nc4=float((classes[torch.cdist(features, means).argmin(1)] != logits.argmax(1)).double().mean()),
    )


def _inverse(scatter: Tensor) -> Tensor:
    return torch.linalg.pinv(scatter, rtol=1e-10, hermitian=True)
