"""The CIFAR tables of docs/semantic-energy.md. It trains the models that are missing.

python benchmarks/semantic_cifar.py recipes/cifar10.toml [--tuning] [--set KEY=VALUE]
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from semantic_common import ROOT, percent, print_header, print_row, trained
from torch import Tensor
from torch.nn import functional as F

from oddlens.data.splits import open_split
from oddlens.evidence import Evidence
from oddlens.metrics import OodMetrics, ood_metrics
from oddlens.models import load_checkpoint
from oddlens.preprocess import Preprocess
from oddlens.sample import Sample
from oddlens.scores import make_score
from oddlens.training import examples
from oddlens.training.schema import MODEL_FILE, Recipe

FITTING_PICTURES = 10_000
TUNING_PICTURES = 1_600
# Every fifth test picture is a normal one for tuning. The tables use the other four fifths.
TUNING_EVERY = 5
AS_STORED = Preprocess(size=(32, 32))
FUSION = "semantic-fusion:layers=4"
SCORES = {
    None: ["msp", "energy", FUSION],
    "energy": ["energy", FUSION],
    "se": ["semantic-energy", "semantic-energy:space=features"],
    "mlse": ["multi-layer-energy"],
    "cfl-mlse": ["multi-layer-energy", FUSION],
}
SEEDS = {"energy": 3, "cfl-mlse": 3}


@dataclass
class Seen:
    """One model's evidence on every set."""

    sample: Sample
    normal: Evidence
    unknown: dict[str, Evidence]
    accuracy: float

    @torch.no_grad()
    def metrics(self, name: str) -> dict[str, OodMetrics]:
        score = make_score(name, "images")
        score.fit(self.sample)
        normal = score(self.normal)
        scores = {name: torch.cat([normal, score(evidence)]) for name, evidence in self.unknown.items()}
        return {name: ood_metrics(both, torch.arange(len(both)) >= len(normal)) for name, both in scores.items()}


def pictures(folder: Path, limit: int | None = None) -> Tensor:
    return torch.stack([torch.from_numpy(example.image) for example in examples.read(open_split(folder), limit=limit)])


def held_out_views(recipe: Recipe) -> dict[str, Tensor]:
    """The outlier classes that no training sees, at three scales, as unknown things come nearer and farther too."""
    split = open_split(recipe.outliers.path, task="images")
    _, held_out = examples.outlier_classes(recipe.outliers, split.class_names)
    frames = torch.stack(
        [torch.from_numpy(split[n].image) for n, e in enumerate(split.entries) if e.labels in held_out]
    )
    frames = frames[torch.randperm(len(frames), generator=torch.Generator().manual_seed(0))][:TUNING_PICTURES]
    pixels = frames.permute(0, 3, 1, 2)
    tiled = pixels.repeat(1, 1, 2, 2)
    views = {"held out": pixels, "close-up": pixels[:, :, 10:22, 10:22], "tiled": tiled}
    resized = {name: F.interpolate(view, 32, mode="bilinear", antialias=True) for name, view in views.items()}
    return {name: view.permute(0, 2, 3, 1) for name, view in resized.items()}


class Sets:
    """The pictures to fit on, the normal ones, and the unknown ones: those for tuning, or those for the tables."""

    def __init__(self, recipe: Recipe, tuning: bool = False, most: int = 8000) -> None:
        train, test = (open_split(recipe.data.train.with_name(part), task="images") for part in ("train", "test"))
        self.fitting = examples.read_pictures(train, AS_STORED, recipe.data.limit or FITTING_PICTURES)
        entries = [entry for number, entry in enumerate(test.entries) if (number % TUNING_EVERY == 0) == tuning]
        self.normal, self.labels = examples.read_pictures(replace(test, entries=entries), AS_STORED, most)
        other = "cifar100" if len(train.class_names) == 10 else "cifar10"
        folders = {"SVHN": "svhn", "Textures": "textures", "Other CIFAR": f"{other}/test"}
        self.unknown = (
            held_out_views(recipe)
            if tuning
            else {name: pictures(ROOT / "runs/data" / folder, min(most, 5000)) for name, folder in folders.items()}
        )

    @torch.no_grad()
    def evidence(self, recipe: Recipe) -> Seen:
        saved = load_checkpoint(recipe.out / MODEL_FILE)
        model = saved.model.to(memory_format=torch.channels_last)

        def run(frames: Tensor) -> Evidence:
            with torch.autocast("cpu", torch.bfloat16):
                parts = [model.evidence(saved.preprocess(part)) for part in frames.split(128)]
            return Evidence.cat(parts).map(Tensor.float)

        normal = run(self.normal)
        accuracy = (normal.logits.argmax(1) == self.labels).float().mean().item()
        unknown = {name: run(frames) for name, frames in self.unknown.items()}
        return Seen(Sample.of(run(self.fitting[0]), self.fitting[1]), normal, unknown, accuracy)


def print_runs(method: str, score: str, runs: list[Seen]) -> None:
    found = [run.metrics(score).values() for run in runs]
    figures = np.array([[(each.fpr95_normal_positive, each.auroc, each.ap) for each in run] for run in found])
    per_set, means = figures[..., 0].mean(0), figures.mean(1).T
    print_row(method, f"`{score}`", *map(percent, [*per_set, *means, [run.accuracy for run in runs]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--tuning", action="store_true", help="one seed, on the held-out outlier classes")
    parser.add_argument("--set", action="append", default=[], help="a change to every fine-tuning run")
    parser.add_argument("--most", type=int, default=8000, help="the most pictures of each test set")
    arguments = parser.parse_args()
    start = trained(arguments.recipe)
    sets = Sets(start, arguments.tuning, arguments.most)
    print_header("Fine-tuning", "Score", *sets.unknown, "Mean FPR95", "AUROC", "AUPR", "Accuracy")
    for method, scores in (SCORES if start.methods else {None: ["default"]}).items():
        seeds = range(1 if arguments.tuning else SEEDS.get(method, 1))
        recipes = [trained(arguments.recipe, method, seed, arguments.set) for seed in seeds] if method else [start]
        runs = [sets.evidence(recipe) for recipe in recipes]
        for score in scores:
            print_runs(method or "none", score, runs)


if __name__ == "__main__":
    main()
