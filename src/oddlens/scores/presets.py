"""What `default` stands for. docs/methods.md has the measurements behind it."""

from oddlens.refine import Coarsening, FeatureSmoothing, GuidedUpsampling
from oddlens.scores.base import Refined, Score, standardized
from oddlens.scores.distances import KNN
from oddlens.scores.logits import Energy
from oddlens.scores.prototypes import Prototypes
from oddlens.scores.subspace import ViM


def default_score(task: str, has_logits: bool) -> Score:
    if task != "pixels":
        distance = standardized(KNN(skip_self=True))
        return 0.5 * distance + 0.5 * standardized(Energy()) if has_logits else distance
    if not has_logits:
        return Refined(Prototypes(), [FeatureSmoothing(), GuidedUpsampling()])
    # Prototypes suit a pretrained backbone, but are blind to the length of h, which narrow decoders need.
    return Refined(0.8 * standardized(ViM()) + 0.2 * standardized(Prototypes(256)), [Coarsening(), GuidedUpsampling()])
