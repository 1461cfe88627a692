"""A recipe's data, read into memory."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oddlens.data.examples import Task
from oddlens.data.splits import Example, Split, open_split
from oddlens.errors import InputError, unknown_name
from oddlens.files import read_text
from oddlens.preprocess import Preprocess
from oddlens.progress import track
from oddlens.training.schema import Data, Outliers


def open_data(data: Data, task: Task) -> tuple[Split, Split | None]:
    """The training and test splits. Both are opened first, so that a wrong path shows before any work."""
    train, test = (
        open_split(path, encoding=data.encoding, hold_out=data.hold_out, task=task) if path else None
        for path in (data.train, data.test)
    )
    assert train is not None
    if test is not None and tuple(test.class_names) != tuple(train.class_names):
        raise InputError(f"{data.test} and {data.train} have different classes: test on the same ones.")
    return train, test


def read(split: Split, kind: type = object, limit: int | None = None) -> Iterator[Example]:
    """Every example, or `limit` evenly spread ones. Their labels must be of this `kind`."""
    numbers = np.linspace(0, len(split), min(limit or len(split), len(split)), endpoint=False).astype(int).tolist()
    for number in track(numbers, f"Reading {split.name}"):
        example = split[number]
        if not isinstance(example.labels, kind):
            raise InputError(
                f"{example.name} in {split.name} has the wrong kind of labels: "
                "give masks to a segmenter, class folders to a classifier, and boxes to a detector."
            )
        yield example


def resized(image: np.ndarray, preprocess: Preprocess) -> Tensor:
    """uint8 `[h,w,3]` at the model's input size."""
    frame = torch.from_numpy(image)
    if preprocess.input_size(*image.shape[:2]) == image.shape[:2]:
        return frame
    return (255 * preprocess.colours(preprocess(frame[None])))[0].round().byte().permute(1, 2, 0)


def stack(frames: list[Tensor], name: object) -> Tensor:
    if len({frame.shape for frame in frames}) > 1:
        raise InputError(f"The pictures in {name} differ in size: set preprocess.size = [height, width].")
    return torch.stack(frames)


def read_pictures(split: Split, preprocess: Preprocess, limit: int | None = None) -> tuple[Tensor, Tensor]:
    """uint8 `[N,h,w,3]` and each picture's class."""
    frames, labels = zip(*((resized(e.image, preprocess), e.labels) for e in read(split, int, limit)), strict=True)
    return stack(list(frames), split.name), torch.tensor(labels)


def _listed(path: Path) -> list[str]:
    return [name for line in read_text(path).splitlines() if (name := line.partition("#")[0].strip())]


def outlier_classes(outliers: Outliers, class_names: tuple[str, ...]) -> tuple[list[int], list[int]]:
    """The outlier classes to train on, and those held out for tuning. Excluded classes are in neither."""
    excluded = _listed(outliers.exclude) if outliers.exclude else []
    if (excluded or outliers.hold_out_every) and not class_names:
        raise InputError(f"{outliers.path} has no classes to leave out: give it one folder per class.")
    if excluded and set(excluded).isdisjoint(class_names):
        raise unknown_name(f"class in {outliers.exclude}", excluded[0], class_names[:5])
    kept = [number for number, name in enumerate(class_names) if name not in excluded]
    held_out = kept[:: outliers.hold_out_every] if outliers.hold_out_every else []
    return [number for number in kept if number not in held_out], held_out


def read_outliers(outliers: Outliers, preprocess: Preprocess) -> Tensor:
    """uint8 `[N,h,w,3]`, from a folder of pictures or of class folders."""
    split = open_split(outliers.path, task="images")
    trained, _ = outlier_classes(outliers, tuple(split.class_names))
    if outliers.exclude or outliers.hold_out_every:
        if not trained:
            raise InputError(f"No class of {outliers.path} is left to train on: exclude fewer.")
        split = of_classes(split, trained)
    return stack([resized(example.image, preprocess) for example in read(split)], outliers.path)


def of_classes(split: Split, classes: Iterable[int]) -> Split:
    wanted = set(classes)
    return replace(split, entries=[entry for entry in split.entries if entry.read_labels() in wanted])
