"""Training segmenters: a U-Net on frames, or a head on a frozen backbone's cached patches."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oddlens.data.splits import Split
from oddlens.distributed import gather, shard
from oddlens.errors import InputError
from oddlens.evidence import VOID, Evidence
from oddlens.metrics.confusion import accuracy, confusion_matrix, mean_iou
from oddlens.models import BackboneSegmenter, Checkpoint, UNet
from oddlens.progress import track
from oddlens.training import examples
from oddlens.training.augment import paste, read_cutouts
from oddlens.training.features import backbone_features
from oddlens.training.job import Job, starting_point
from oddlens.training.schema import Recipe
from oddlens.training.supervised import RowJob, SupervisedJob

# A patch keeps this many labels each way, as its soft label.
LABELS_PER_SIDE = 4


def _at_size(labels: Tensor, size: Iterable[int]) -> Tensor:
    return F.interpolate(labels[None, None].float(), tuple(size), mode="nearest-exact")[0, 0].short()


def _read_frames(job: Job, split: Split) -> list[tuple[Tensor, Tensor]]:
    """Frames and labels at the model's input size. Unknown pixels in training data are void, never outliers."""
    pairs = []
    for example in examples.read(split, np.ndarray, job.recipe.data.limit):
        frame = examples.resized(example.image, job.checkpoint.preprocess)
        pairs.append((frame, _at_size(torch.as_tensor(example.labels), frame.shape[:2]).clamp_min(VOID)))
    return pairs


def _quality(job: Job, pairs: Iterable[tuple[Tensor, np.ndarray]]) -> dict[str, float]:
    """From each test frame's logits `[1,C,h,w]` and its labels at their own size."""
    classes = len(job.checkpoint.class_names)
    matrix = torch.zeros(classes, classes, dtype=torch.long)
    for logits, labels in pairs:
        prediction = F.interpolate(logits.float(), labels.shape, mode="bilinear").max(1).indices[0]
        matrix += confusion_matrix(prediction.cpu(), torch.as_tensor(labels), classes)
    matrix = torch.stack(gather(matrix)).sum(0)
    if not matrix.any():
        raise InputError(f"{job.recipe.data.test} holds no pixel of a known class: test on other frames.")
    return {"miou": mean_iou(matrix), "accuracy": accuracy(matrix)}


class FrameSegmenterJob(SupervisedJob):
    def __init__(self, recipe: Recipe, start: Checkpoint, device: torch.device, train: Split, test: Split | None):
        super().__init__(recipe, start, device)
        frames, labels = zip(*_read_frames(self, train), strict=True)
        self.frames, self.labels, self.test = examples.stack(list(frames), train.name), torch.stack(labels), test
        self.examples = len(frames)
        self.cutouts = read_cutouts(recipe.outliers) if recipe.outliers and self.uses_outliers else []
        self.begin(self.labels)

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        recipe = self.recipe
        chosen = self.draw(self.examples, recipe.batch_size, step)
        frames, labels = self.frames[chosen], self.labels[chosen]
        mirrored = torch.rand(len(chosen)) < 0.5 * recipe.data.flip
        frames[mirrored], labels[mirrored] = frames[mirrored].flip(2), labels[mirrored].flip(2)
        if recipe.outliers and self.cutouts:
            for place in torch.randperm(len(chosen))[: max(1, round(recipe.outliers.paste_share * len(chosen)))]:
                paste(frames[place], labels[place], self.cutouts)
        return frames, labels

    def evidence(self, inputs: Tensor) -> Evidence:
        return self.model.evidence(self.checkpoint.preprocess.normalise(inputs.permute(0, 3, 1, 2)))

    def _logits(self, image: np.ndarray) -> Tensor:
        with self.mixed_precision():
            return self.evidence(examples.resized(image, self.checkpoint.preprocess)[None].to(self.device)).logits

    def measure(self) -> dict[str, float]:
        assert self.test is not None
        own = (self.test[number] for _, number in track(list(shard(range(len(self.test)))), "Testing"))
        return _quality(self, ((self._logits(example.image), np.asarray(example.labels)) for example in own))


class PatchSegmenterJob(RowJob):
    def __init__(self, recipe: Recipe, start: Checkpoint, device: torch.device, train: Split, test: Split | None):
        super().__init__(recipe, start, device)
        self.test = test
        pairs = _read_frames(self, train)
        copies = [(frame.flip(1), labels.flip(1)) for frame, labels in pairs] if recipe.data.flip else []
        if recipe.outliers and self.uses_outliers:
            copies += self._with_outliers(pairs, read_cutouts(recipe.outliers), recipe.outliers.paste_share)
        pairs += copies
        maps = backbone_features(self, [frame[None] for frame, _ in pairs])
        patch_labels = [
            F.pixel_unshuffle(_at_size(labels, LABELS_PER_SIDE * np.array(grid.shape[2:]))[None], LABELS_PER_SIDE)
            for grid, (_, labels) in zip(maps, pairs, strict=True)
        ]
        self.load(*(torch.cat([grid.flatten(-2).squeeze(0).T for grid in grids]) for grids in (maps, patch_labels)))

    @staticmethod
    def _with_outliers(
        pairs: list[tuple[Tensor, Tensor]], cutouts: list[Tensor], share: float
    ) -> list[tuple[Tensor, Tensor]]:
        """Copies of some frames with three things pasted into each. Every seed gets the same, to share the cache."""
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            chosen = torch.randperm(len(pairs))[: max(1, round(share * len(pairs)))]
            copies = [(pairs[number][0].clone(), pairs[number][1].clone()) for number in chosen]
            for frame, labels in copies * 3:
                paste(frame, labels, cutouts)
        return copies

    def measure(self) -> dict[str, float]:
        assert self.test is not None
        test = list(examples.read(self.test, np.ndarray))
        maps = backbone_features(self, [examples.resized(e.image, self.checkpoint.preprocess)[None] for e in test])
        pairs = (
            (self.model.head(maps[place].to(self.device).float()), np.asarray(example.labels))
            for place, example in shard(test)
        )
        return _quality(self, pairs)


def make_job(recipe: Recipe, device: torch.device) -> Job:
    train, test = examples.open_data(recipe.data, "pixels")
    start = starting_point(recipe, (UNet, BackboneSegmenter), tuple(train.class_names))
    kind = PatchSegmenterJob if isinstance(start.model, BackboneSegmenter) else FrameSegmenterJob
    return kind(recipe, start, device, train, test)
