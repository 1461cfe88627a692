"""Training classifiers: a WideResNet on pictures, or a head on a frozen backbone's cached features."""

import torch
from torch import Tensor

from oddlens.data.splits import Split
from oddlens.errors import InputError
from oddlens.evidence import UNKNOWN, Evidence
from oddlens.models import BackboneClassifier, Checkpoint, WideResNet
from oddlens.training import examples
from oddlens.training.augment import jitter
from oddlens.training.features import backbone_features
from oddlens.training.job import Job, starting_point
from oddlens.training.schema import Recipe
from oddlens.training.supervised import RowJob, SupervisedJob

_TEST_BATCH = 128
_BACKBONE_BATCH = 32


def _accuracy(job: Job, logits: list[Tensor], labels: Tensor) -> dict[str, float]:
    if not (labels >= 0).any():
        raise InputError(f"{job.recipe.data.test} holds no picture of a known class: test on some.")
    return {"accuracy": (torch.cat(logits).argmax(1).cpu() == labels)[labels >= 0].float().mean().item()}


class PictureClassifierJob(SupervisedJob):
    def __init__(self, recipe: Recipe, start: Checkpoint, device: torch.device, train: Split, test: Split | None):
        super().__init__(recipe, start, device)
        frames, labels = examples.read_pictures(train, start.preprocess, recipe.data.limit)
        self.frames, self.labels, self.test = frames[labels >= 0], labels[labels >= 0], test
        self.examples = len(self.labels)
        if recipe.outliers and self.uses_outliers:
            same_size = start.preprocess.model_copy(update={"size": tuple(frames.shape[1:3])})
            self.outliers = examples.read_outliers(recipe.outliers, same_size)
        self.begin(self.labels)

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        recipe, data = self.recipe, self.recipe.data
        chosen = self.draw(self.examples, recipe.batch_size, step)
        pixels, labels = jitter(self.frames[chosen], data.flip, data.shift), self.labels[chosen]
        if not (recipe.outliers and self.uses_outliers):
            return pixels, labels
        outliers = self.outliers[self.draw(len(self.outliers), recipe.outlier_batch_size, step)]
        outliers = jitter(outliers, data.flip, data.shift, recipe.outliers.zoom)
        return torch.cat([pixels, outliers]), torch.cat([labels, torch.full([len(outliers)], UNKNOWN)])

    def evidence(self, inputs: Tensor) -> Evidence:
        inputs = self.checkpoint.preprocess.normalise(inputs)
        return self.model.evidence(inputs.contiguous(memory_format=torch.channels_last))

    def measure(self) -> dict[str, float]:
        assert self.test is not None
        frames, labels = examples.read_pictures(self.test, self.checkpoint.preprocess)
        with self.mixed_precision():
            parts = frames.permute(0, 3, 1, 2).split(_TEST_BATCH)
            return _accuracy(self, [self.evidence(part.to(self.device)).logits for part in parts], labels)


class FrozenClassifierJob(RowJob):
    def __init__(self, recipe: Recipe, start: Checkpoint, device: torch.device, train: Split, test: Split | None):
        super().__init__(recipe, start, device)
        self.test = test
        frames, labels = examples.read_pictures(train, start.preprocess, recipe.data.limit)
        frames, labels = frames[labels >= 0], labels[labels >= 0]
        if recipe.data.flip:
            frames, labels = torch.cat([frames, frames.flip(2)]), labels.repeat(2)
        features = self._features(frames)
        if recipe.outliers and self.uses_outliers:
            outliers = self._features(examples.read_outliers(recipe.outliers, start.preprocess))
            features, labels = (
                torch.cat([features, outliers]),
                torch.cat([labels, torch.full([len(outliers)], UNKNOWN)]),
            )
        self.load(features, labels[:, None])

    def _features(self, frames: Tensor) -> Tensor:
        return torch.cat(backbone_features(self, frames.split(_BACKBONE_BATCH), pool=True))

    def measure(self) -> dict[str, float]:
        assert self.test is not None
        frames, labels = examples.read_pictures(self.test, self.checkpoint.preprocess)
        return _accuracy(self, [self.evidence(self._features(frames).to(self.device)).logits], labels)


def make_job(recipe: Recipe, device: torch.device) -> Job:
    train, test = examples.open_data(recipe.data, "images")
    start = starting_point(recipe, (WideResNet, BackboneClassifier), tuple(train.class_names))
    kind = FrozenClassifierJob if isinstance(start.model, BackboneClassifier) else PictureClassifierJob
    return kind(recipe, start, device, train, test)
