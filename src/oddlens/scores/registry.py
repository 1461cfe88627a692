"""Scores by name."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from oddlens.errors import InputError, first_line, unknown_name
from oddlens.refine import STEPS
from oddlens.scores.base import Refined, Score
from oddlens.scores.distances import KNN, Mahalanobis
from oddlens.scores.dropout import HeadDropout
from oddlens.scores.logits import MSP, SML, Energy, Entropy, MaxLogit, RbA
from oddlens.scores.presets import default_score
from oddlens.scores.prototypes import Prototypes
from oddlens.scores.recall import dropout_vim
from oddlens.scores.semantic import MultiLayerEnergy, SemanticEnergy, semantic_fusion
from oddlens.scores.subspace import NECO, OriginalNECO, ViM, hybrid

T = TypeVar("T")
SCORES: dict[str, Callable[..., Score]] = {
    "hybrid": hybrid,
    "neco": NECO,
    "energy": Energy,
    "msp": MSP,
    "max-logit": MaxLogit,
    "entropy": Entropy,
    "sml": SML,
    "rba": RbA,
    "mahalanobis": Mahalanobis,
    "mahalanobis-normalised": partial(Mahalanobis, normalise=True),
    "knn": KNN,
    "prototypes": Prototypes,
    "vim": ViM,
    "neco-original": OriginalNECO,
    "head-dropout": HeadDropout,
    "dropout-vim": dropout_vim,
    "semantic-energy": SemanticEnergy,
    "multi-layer-energy": MultiLayerEnergy,
    "semantic-fusion": semantic_fusion,
}


def make_score(name: str, task: str = "pixels", has_logits: bool = True) -> Score:
    """A score from its name, its settings and any refinement steps: `hybrid:alpha=0.5,rank=16+gaussian`.

    What `default` stands for depends on `task` and `has_logits`.
    """
    first, *steps = re.split(r"\+(?=\s*[A-Za-z])", name)
    score = _make("score", first, SCORES | {"default": partial(default_score, task, has_logits)})
    return Refined(score, [_make("refinement step", step, STEPS) for step in steps]) if steps else score


def _make(what: str, text: str, makers: Mapping[str, Callable[..., T]]) -> T:
    name, _, settings = text.strip().partition(":")
    name = name.lower().replace("_", "-")
    if name not in makers:
        raise unknown_name(what, name, makers)
    pairs = (setting.partition("=") for setting in settings.split(",") if setting)
    try:
        return makers[name](**{key.strip(): _value(value.strip()) for key, _, value in pairs})
    except TypeError as error:
        raise InputError(f"Cannot make {text!r} ({first_line(error)}): write settings as name:key=value.") from error


def _value(text: str) -> object:
    return text if text.isalpha() and text.lower() not in ("true", "false") else _number(text.lower())


def _number(text: str) -> object:
    try:
        return float(text) if "." in text else json.loads(text)
    except ValueError as error:
        raise InputError(f"The setting {text!r} is not a number: write settings as name:key=value.") from error
