"""Training from TOML recipes. One loop serves segmenters, classifiers and detectors."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from oddlens.distributed import join, pick_device
from oddlens.training.schema import Recipe, load_recipe

__all__ = ["Recipe", "train", "train_recipe"]


def train(
    recipe_path: Path | str,
    overwrite: bool = False,
    device: str = "auto",
    *,
    method: str | None = None,
    changes: Mapping[str, Any] | None = None,
) -> dict[str, float]:
    """Run a recipe, or resume it, and return its metrics. The model goes to `model.safetensors` in its `out`.

    `method` names one of the recipe's ways to fine-tune its result. `changes` is laid over the recipe's keys.
    """
    return train_recipe(load_recipe(Path(recipe_path), method, changes), overwrite, device)


def train_recipe(recipe: Recipe, overwrite: bool = False, device: str = "auto") -> dict[str, float]:
    from oddlens.training.loop import run, will_resume

    join()
    resume = will_resume(recipe, overwrite)
    make_job = importlib.import_module(f"oddlens.training.{recipe.task}").make_job
    with torch.random.fork_rng([]):
        torch.manual_seed(recipe.seed)
        return run(make_job(recipe, pick_device(device)), resume)
