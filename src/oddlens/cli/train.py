"""`oddlens train`."""

import importlib
from pathlib import Path
from typing import Annotated

import typer

from oddlens.cli.options import Device, Overwrite

# Tasks that are more than one training run. Each module has `run(recipe_path, overwrite=..., device=...)`.
_PIPELINES = {"road": "oddlens.training.road", "study": "oddlens.study"}


def train(
    recipe: Annotated[Path, typer.Argument(help="A TOML recipe. Paths in it are relative to it.")],
    method: Annotated[
        str | None, typer.Option(help="Fine-tune the recipe's trained model by one of the recipe's methods.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe. Repeatable.")
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Train a segmenter, classifier or detector from a recipe. Run it again to resume."""
    from oddlens import distributed
    from oddlens.errors import InputError
    from oddlens.training import train_recipe
    from oddlens.training.recipe import parse_changes, read_table
    from oddlens.training.schema import MODEL_FILE, load_recipe

    task = str(read_table(recipe).get("task"))
    if task in _PIPELINES:
        if method or settings:
            raise InputError(f"A {task} recipe takes neither --method nor --set: edit a copy of it instead.")
        importlib.import_module(_PIPELINES[task]).run(recipe, overwrite=overwrite, device=device)
        return
    loaded = load_recipe(recipe, method, parse_changes(settings or []))
    metrics = train_recipe(loaded, overwrite, device)
    if distributed.rank() == 0:
        typer.echo(", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        typer.echo(f"Saved {loaded.out / MODEL_FILE}")
