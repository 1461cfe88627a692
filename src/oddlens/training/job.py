"""What the training loop needs from a task."""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oddlens.distributed import world_size
from oddlens.errors import InputError, unknown_name
from oddlens.models import Backbone, Checkpoint, load_checkpoint
from oddlens.parts import Part
from oddlens.preprocess import Preprocess
from oddlens.training.schema import Recipe, construct


class Job(nn.Module, ABC):
    """A model with its data and losses. Whatever changes in training is a parameter or a buffer of this module.

    The loop seeds torch before every step, so a step's randomness depends on its number alone.
    """

    examples: int

    def __init__(self, recipe: Recipe, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__()
        if recipe.batch_size < world_size():
            raise InputError(f"A batch of {recipe.batch_size} cannot feed {world_size()} processes: raise batch_size.")
        self.recipe, self.checkpoint, self.device = recipe, checkpoint, device
        self.model: Any = checkpoint.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @abstractmethod
    def forward(self, step: int) -> Tensor:
        """The loss of this step's joint batch: the same value on every process."""

    @abstractmethod
    def measure(self) -> dict[str, float]:
        """The model's quality on the recipe's test data."""

    def mixed_precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.recipe.precision == "bfloat16")

    def draw(self, count: int, size: int, step: int) -> Tensor:
        """The `step`-th batch of numbers below `count`, from an order that is shuffled anew for each pass."""
        first = step * size
        passes = range(first // count, (first + size - 1) // count + 1)
        orders = [_shuffled(count, self.recipe.seed, number) for number in passes]
        order = orders[0] if len(orders) == 1 else torch.cat(orders)
        return order[first % count :][:size]


@functools.lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, number: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng([seed, number]).permutation(count))


def _fitting(preprocess: Preprocess, stride: int) -> Preprocess:
    if any(side % stride for side in preprocess.size or ()):
        raise InputError(f"The backbone has patches of {stride} pixels: make preprocess.size multiples of that.")
    return preprocess.model_copy(update={"multiple": math.lcm(preprocess.multiple, stride)})


def starting_point(recipe: Recipe, models: tuple[type[Part], ...], class_names: tuple[str, ...]) -> Checkpoint:
    """The checkpoint that `start` names, or else a new model of one of these classes."""
    if not class_names:
        raise InputError(f"{recipe.data.train} has no class labels: train on a labelled data set.")
    # A detector's labels count from 1, and a checkpoint's names are looked up by label.
    names = ("background", *class_names) if recipe.task == "detector" else class_names
    if recipe.start is None:
        settings, kinds = dict(recipe.model), {model.__name__: model for model in models}
        kind = str(settings.pop("kind"))
        if kind not in kinds:
            raise unknown_name(f"kind of {recipe.task}", kind, kinds)
        preprocess = recipe.preprocess
        if "backbone" in inspect.signature(kinds[kind]).parameters:
            backbone = settings.get("backbone", {})
            backbone = backbone if isinstance(backbone, dict) else {"name": backbone}
            settings["backbone"] = construct(Backbone, backbone, "model.backbone")
            preprocess = _fitting(preprocess, settings["backbone"].stride)
        model = construct(kinds[kind], settings, "model", classes=len(class_names))
        return Checkpoint(model, preprocess, names)
    if not recipe.start.is_file():
        raise InputError(f"There is no model to start from at {recipe.start}: train it first, without --method.")
    start = load_checkpoint(recipe.start)
    if not isinstance(start.model, models) or start.class_names != names:
        raise InputError(
            f"{recipe.start} is not a {recipe.task} for the classes of {recipe.data.train}: start from one that is."
        )
    return start
