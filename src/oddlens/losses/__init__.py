"""Losses that teach a model its limits. Each is an nn.Module, called as `loss(evidence, labels)`."""

from oddlens.evidence import UNKNOWN, VOID
from oddlens.losses.base import Loss
from oddlens.losses.clusters import ClusterFocalLoss, IILoss, LogitNorm
from oddlens.losses.outliers import EnergyHinge, OutlierExposure, SemanticHinge, VirtualOutliers

# The names that recipes use.
LOSSES: dict[str, type[Loss]] = {
    "energy_hinge": EnergyHinge,
    "semantic_hinge": SemanticHinge,
    "outlier_exposure": OutlierExposure,
    "virtual_outliers": VirtualOutliers,
    "ii": IILoss,
    "cluster_focal": ClusterFocalLoss,
    "logit_norm": LogitNorm,
}

__all__ = [
    "LOSSES",
    "UNKNOWN",
    "VOID",
    "ClusterFocalLoss",
    "EnergyHinge",
    "IILoss",
    "LogitNorm",
    "Loss",
    "OutlierExposure",
    "SemanticHinge",
    "VirtualOutliers",
]
