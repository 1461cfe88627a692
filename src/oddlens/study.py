"""The Energy-Aware NECO study from one recipe: train the members, fit the scores, evaluate, and write the report."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from oddlens import distributed
from oddlens.data.minimuad import download_minimuad
from oddlens.data.splits import Split, open_split
from oddlens.errors import InputError
from oddlens.evaluation import ODIN, Baseline, Ensemble, Evaluation, MCDropout, evaluate, fit_temperatures, with_scores
from oddlens.files import read_text
from oddlens.loading import new_monitor
from oddlens.preprocess import Side
from oddlens.progress import say
from oddlens.report import main_table, refuse_output, write_report
from oddlens.scores import make_score
from oddlens.training import train_recipe
from oddlens.training.loop import METRICS_FILE
from oddlens.training.recipe import RecipePath, Section, Table, read_recipe, validate
from oddlens.training.schema import MODEL_FILE, Recipe


class Sets(Section):
    fit: RecipePath
    test: RecipePath
    unknown: tuple[RecipePath, ...] = ()
    encoding: str | None = None
    size: tuple[Side, Side] | None = None
    test_unknowns: bool = True
    minimuad: RecipePath | None = None


class Study(Section):
    """docs/neco-study.md explains each key."""

    task: Literal["study"]
    out: RecipePath
    members: PositiveInt = 3
    training: Table | None = None
    models: tuple[RecipePath, ...] = ()
    scores: dict[str, str] = Field({"hybrid": "hybrid", "neco": "neco", "energy": "energy"}, min_length=1)
    mc_dropout: tuple[Annotated[int, Field(ge=2)], ...] = ()
    odin: bool = False
    temperatures: bool = True
    data: Sets

    @model_validator(mode="after")
    def _has_models(self) -> Self:
        if (self.training is None) == (not self.models):
            raise InputError("a study needs its models: give either [training], or `models` with trained ones.")
        return self


def run(recipe_path: Path | str, overwrite: bool = False, device: str = "auto") -> Evaluation:
    """Run it again to resume: members that are already trained with the same settings are kept."""
    path = Path(recipe_path)
    study = read_recipe(path, Study)
    distributed.join()
    # Everything that can be refused is refused before hours of training.
    refuse_output(study.out / "report", overwrite)
    recipes = _member_recipes(study, path)
    for name in study.scores.values():
        make_score(name)
    fit, test, *unknown = _open_sets(study.data)
    for recipe in recipes:
        if not _is_trained(recipe):
            say(f"Training {recipe.out.name} of {len(recipes)}.")
            train_recipe(recipe, overwrite, device)

    files = study.models or [recipe.out / MODEL_FILE for recipe in recipes]
    members = [new_monitor(str(file), device=device) for file in files]
    monitor = with_scores(members[0], study.scores, fit)
    baselines: list[Baseline] = [Ensemble(members)] if len(members) > 1 else []
    baselines += [MCDropout(monitor, passes) for passes in study.mc_dropout]
    baselines += [ODIN(monitor)] if study.odin else []
    temperatures = fit_temperatures(monitor, fit) if study.temperatures else None
    found = evaluate(monitor, test, unknown, baselines=baselines, temperatures=temperatures)
    page = write_report(found, study.out / "report", title=path.stem, pdf=True, overwrite=overwrite)
    if distributed.rank() == 0:
        print(f"{main_table(found.results)}\nReport: {page}")
    return found


def _member_recipes(study: Study, path: Path) -> list[Recipe]:
    if study.training is None:
        return []
    table = {"task": "segmenter", "out": study.out} | study.training
    first = validate(table, Recipe, path)
    return [
        first.model_copy(update={"seed": first.seed + number, "out": study.out / f"member-{number + 1}"})
        for number in range(study.members)
    ]


def _is_trained(recipe: Recipe) -> bool:
    if not all((recipe.out / name).is_file() for name in (MODEL_FILE, METRICS_FILE)):
        return False
    unimportant = {key: getattr(recipe, key) for key in ("out", "cache", "save_every")}
    try:
        saved = json.loads(read_text(recipe.out / METRICS_FILE))["recipe"]
        return Recipe.model_validate(saved | unimportant).model_dump() == recipe.model_dump()
    except (ValueError, LookupError, TypeError):
        return False


def _open_sets(data: Sets) -> list[Split]:
    if data.minimuad and distributed.rank() == 0:
        download_minimuad(data.minimuad)
    distributed.gather(None)  # No process reads before the download is complete.
    sets = [
        replace(open_split(p, encoding=data.encoding), size=data.size) for p in (data.fit, data.test, *data.unknown)
    ]
    if not data.test_unknowns:
        sets[1] = sets[1].without_unknowns()
    return sets
