"""`oddlens train recipes/road.toml`: the built-in road monitors, from normal photos alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt, StringConstraints

from oddlens.data.splits import Example, open_split
from oddlens.decisions import require_enough
from oddlens.distributed import join, pick_device
from oddlens.errors import unknown_name
from oddlens.files import refuse_existing
from oddlens.models.backbone import DINOV2_SMALL, Backbone, SalientSegmenter
from oddlens.monitor import Monitor
from oddlens.preprocess import Preprocess
from oddlens.progress import say, track
from oddlens.refine import Context, Matting
from oddlens.scores import Refined
from oddlens.training import road_networks as networks
from oddlens.training.recipe import RecipePath, Section, read_recipe
from oddlens.training.road_lessons import Bank, evidence_of, make_bank, scene_lesson, vehicle_lessons
from oddlens.training.road_scenes import practice_scene
from oddlens.training.road_views import BOXED, Source, View, boxed_sources, look, photos_of, resized, street_sources

Span = Annotated[int, Field(ge=56, le=4096)]
Share = Annotated[float, Field(gt=0, lt=1)]


class Streets(Section):
    """Labelled frames from two or more drives. Every `every`-th gives prototypes; all give practice scenes."""

    fit: RecipePath
    calibrate: RecipePath
    every: PositiveInt = 3
    spans: list[Span] = Field([700, 1050, 1400], min_length=1)


class Photos(Section):
    """Photos with boxes. Those count that show one of `vehicles` or `backdrop_of`, and else only `people`."""

    fit: RecipePath
    calibrate: RecipePath
    vehicles: list[str] = Field(min_length=1)
    people: list[str] = Field([])
    backdrop_of: list[str] = Field([])  # only what lies around these is normal
    held_out: list[str] = Field([])  # vehicles that take turns at playing the unknown
    spans: list[Span] = Field([700, 1050], min_length=1)


class Steps(Section):
    head: PositiveInt = 1500
    probe: PositiveInt = 2000
    context: PositiveInt = 1200
    matting: PositiveInt = 4000


class Shipped(Section):
    span: Span
    false_alarms: Share


class RoadRecipe(Section):
    task: Literal["road"]
    out: RecipePath
    cache: RecipePath | None = None
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    backbone: str = DINOV2_SMALL
    pretrained: bool = True
    prototypes: Annotated[int, Field(ge=64, le=1 << 16)] = 2304
    scenes: Annotated[int, Field(ge=8, le=20_000)] = 1000
    streets: Streets
    photos: Photos
    steps: Steps = Steps()
    monitors: dict[Annotated[str, StringConstraints(pattern=r"^\w[\w\-]*$")], Shipped] = Field(min_length=1)


@dataclass(frozen=True)
class Views:
    class_names: tuple[str, ...]
    streets: list[View]
    boxed: list[View]
    scenes: list[View]


def run(recipe_path: Path | str, overwrite: bool = False, device: str = "auto") -> None:
    """Writes `NAME.safetensors` into the recipe's `out` for each of its monitors."""
    recipe = read_recipe(Path(recipe_path), RoadRecipe)
    files = {name: recipe.out / f"{name}.safetensors" for name in recipe.monitors}
    for file in files.values():
        refuse_existing(file, overwrite)
    join()
    unseen = calibration_photos(recipe)
    for shipped in recipe.monitors.values():
        require_enough(len(unseen), shipped.false_alarms, "frame")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(recipe.seed)
        backbone = Backbone(recipe.backbone, recipe.pretrained).to(pick_device(device))
        views = gather_views(recipe, backbone)
        model = SalientSegmenter(backbone, len(views.class_names))
        networks.train_head(model.head, views.streets, len(views.class_names), recipe.steps.head)
        bank = make_bank(views.streets, views.boxed, recipe.prototypes)
        score = Refined(bank.score(), train_steps(recipe, views, model, bank))
        usual = torch.cat([bank.score(view.group)(evidence_of(view, model.head)).flatten() for view in views.streets])
    model.eval().to(pick_device(device))
    monitors = {}
    for name, shipped in recipe.monitors.items():
        preprocess = Preprocess(span=shipped.span, enlarge=True, multiple=backbone.stride)
        monitor = Monitor(model, {"road": score}, preprocess=preprocess, class_names=views.class_names)
        monitor.normal_range = (float(usual.median()), float(np.quantile(usual, 0.99)))
        monitors[name] = monitor.calibrate([example.image for example in unseen], shipped.false_alarms)
    for name, monitor in monitors.items():
        monitor.save(files[name])
        say(f"Saved {files[name]}")


def calibration_photos(recipe: RoadRecipe) -> list[Example]:
    photos = recipe.photos
    boxed = photos_of(open_split(photos.calibrate, task="boxes"), photos.vehicles + photos.people, photos.vehicles)
    return [*open_split(recipe.streets.calibrate), *boxed]


def gather_views(recipe: RoadRecipe, backbone: Backbone) -> Views:
    photos, street_split = recipe.photos, open_split(recipe.streets.fit)
    box_split = open_split(photos.fit, task="boxes")
    kinds, subjects = photos.vehicles + photos.people, photos.vehicles + photos.backdrop_of
    for name in kinds + subjects:
        if name not in box_split.class_names:
            raise unknown_name(f"class of {box_split.name}", name, box_split.class_names)
    for name in photos.held_out:
        if name not in photos.vehicles:
            raise unknown_name("vehicle to hold out", name, photos.vehicles)
    streets = street_sources(street_split)
    boxed = boxed_sources(photos_of(box_split, kinds + subjects, subjects), box_split.class_names, kinds)
    skins = [source.photo.image for source in boxed + streets[::6]]

    def as_they_are(sources: Sequence[Source], spans: Sequence[int], job: str) -> list[View]:
        def make(place: int) -> Source:
            return resized(sources[place], spans[place % len(spans)], backbone.stride)

        return look(backbone, make, len(sources), recipe.cache, job)

    def scene(place: int) -> Source:
        rng = np.random.default_rng([recipe.seed, place])
        sources = boxed if place % 5 < 2 else streets
        source = sources[rng.integers(len(sources))]
        return Source(practice_scene(source.photo, skins, backbone.stride, rng), source.group)

    return Views(
        street_split.class_names,
        as_they_are(streets[:: recipe.streets.every], recipe.streets.spans, "Looking at streets"),
        as_they_are(boxed, photos.spans, "Looking at photos"),
        look(backbone, scene, recipe.scenes, recipe.cache, "Looking at practice scenes"),
    )


def train_steps(recipe: RoadRecipe, views: Views, model: SalientSegmenter, bank: Bank) -> tuple[Context, Matting]:
    context, matting = Context(model.backbone.width, len(views.class_names), model.backbone.heads), Matting()
    held_out = [BOXED + recipe.photos.vehicles.index(name) for name in recipe.photos.held_out]
    scenes = [scene_lesson(view, model.head, bank) for view in track(views.scenes, "Scoring practice scenes")]
    vehicles = [lesson for view in views.boxed for lesson in vehicle_lessons(view, model.head, bank, held_out)]
    networks.train_probe(context, views.scenes, recipe.steps.probe)
    # Photos are few beside the scenes, and count twice.
    networks.train_context(context, scenes + 2 * vehicles, recipe.steps.context)
    networks.train_matting(matting, context, scenes, recipe.steps.matting)
    return context, matting
