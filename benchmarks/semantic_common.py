"""What the semantic-energy benchmarks share: training what is missing, and printing tables."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from timing import table, table_row
from torch import Tensor

from oddlens.models import Backbone
from oddlens.training import train_recipe
from oddlens.training.recipe import parse_changes
from oddlens.training.schema import MODEL_FILE, Recipe, load_recipe

ROOT = Path(__file__).resolve().parent.parent


def trained(recipe: Path, method: str | None = None, seed: int = 0, settings: Sequence[str] = ()) -> Recipe:
    """The recipe of `oddlens train RECIPE --method METHOD --set ...`, run now unless its model exists."""
    changes: dict[str, Any] = parse_changes(settings) | {"seed": seed}
    out = load_recipe(recipe, method).out
    marks = [*settings, *[f"seed={seed}"] * (seed > 0)]
    loaded = load_recipe(recipe, method, changes | {"out": out.with_name("+".join([out.name, *marks]))})
    if not (loaded.out / MODEL_FILE).exists():
        train_recipe(loaded)
    return loaded


def percent(fractions: Iterable[float] | float) -> str:
    """One run's figure, or the mean and standard deviation of several runs'."""
    values = 100 * np.atleast_1d(np.asarray(fractions))
    return f"{values.mean():.1f}" + (f" ± {values.std(ddof=1):.1f}" if len(values) > 1 else "")


def print_row(*cells: object) -> None:
    print(table_row(cells), flush=True)


def print_header(*cells: str) -> None:
    print(table(cells, []), flush=True)


def remembering(backbone: Backbone) -> Callable[[Tensor], Tensor]:
    """A `forward` for every model on this frozen backbone, which runs it once a picture."""
    forward, memory = backbone.forward, {}

    def remembered(inputs: Tensor) -> Tensor:
        key = (inputs.shape, hashlib.sha256(inputs.contiguous().numpy()).digest())
        if key not in memory:
            memory[key] = forward(inputs).half()
        return memory[key].float()

    return remembered
