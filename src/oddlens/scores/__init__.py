"""Scores: modules from Evidence to one number a row, larger for more unusual input."""

from oddlens.scores.base import Refined, Score, Standardized, Weighted, pointwise, standardized
from oddlens.scores.distances import KNN, Mahalanobis
from oddlens.scores.dropout import HeadDropout
from oddlens.scores.logits import MSP, SML, Energy, Entropy, MaxLogit, RbA
from oddlens.scores.prototypes import Prototypes
from oddlens.scores.registry import SCORES, make_score
from oddlens.scores.semantic import Centres, MultiLayerEnergy, SemanticEnergy, semantic_fusion
from oddlens.scores.subspace import NECO, OriginalNECO, ViM, hybrid

__all__ = [
    "KNN",
    "MSP",
    "NECO",
    "SCORES",
    "SML",
    "Centres",
    "Energy",
    "Entropy",
    "HeadDropout",
    "Mahalanobis",
    "MaxLogit",
    "MultiLayerEnergy",
    "OriginalNECO",
    "Prototypes",
    "RbA",
    "Refined",
    "Score",
    "SemanticEnergy",
    "Standardized",
    "ViM",
    "Weighted",
    "hybrid",
    "make_score",
    "pointwise",
    "semantic_fusion",
    "standardized",
]
