"""What is ranked against what: the sets of an evaluation, and which of their items are normal or unknown."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oddlens import distributed
from oddlens.batches import batch_pixels, runs
from oddlens.data.examples import Labels, Task
from oddlens.data.prefetch import prefetch
from oddlens.data.splits import Boxes, Example, Split, open_split
from oddlens.errors import InputError
from oddlens.evidence import UNKNOWN, VOID
from oddlens.monitor import Monitor
from oddlens.progress import track
from oddlens.result import Result
from oddlens.watcher import Watcher

Data = str | os.PathLike[str] | Split
_SAME_OBJECT_IOU = 0.5


@dataclass(frozen=True)
class Frames:
    """Neighbouring pictures of one set. `numbers` count through all the sets."""

    numbers: list[int]
    examples: list[Example]
    pictures: Tensor


@dataclass(frozen=True)
class Protocol:
    """The normals of `sets[0]` are ranked against the unknowns of each set, its own included, one set at a time.

    `level` is what one score stands for. A segmenter is judged by each frame's peak where masks are lacking.
    """

    sets: tuple[Split, ...]
    level: Task
    task: Task  # the model's
    class_names: tuple[str, ...]  # the model's, without a detector's background
    first_label: int

    def frames(self, place: int, device: torch.device) -> Iterator[Frames]:
        """This process's share of one set."""
        split, first = self.sets[place], sum(map(len, self.sets[:place]))
        mine = [number for number, _ in distributed.shard(range(len(split)))]
        read = track(prefetch((first + number, split[number]) for number in mine), split.name, len(mine))
        for run in runs(((torch.from_numpy(e.image), (number, e)) for number, e in read), batch_pixels(device)):
            pictures, details = zip(*run, strict=True)
            yield Frames([number for number, _ in details], [e for _, e in details], torch.stack(pictures))

    def frame_truth(self, place: int, frames: Frames) -> np.ndarray:
        """For each frame: UNKNOWN if it holds anything unknown, VOID if it is left out, else its class or 0."""
        truth = np.array([_frame_label(example.labels) for example in frames.examples])
        if place == 0:
            return truth
        marks_unknowns = self.sets[place].task == "pixels"
        return np.where(truth == UNKNOWN, UNKNOWN, VOID) if marks_unknowns else np.full_like(truth, UNKNOWN)

    def truth(self, place: int, frames: Frames, result: Result) -> np.ndarray:
        """A label for each score: `[B,H,W]`, `[B]`, or one for each detected box, image after image."""
        if self.level == "images":
            return self.frame_truth(place, frames)
        if self.level == "pixels":
            masks = np.stack([np.asarray(example.labels) for example in frames.examples])
            return masks if place == 0 else np.minimum(masks, VOID)
        pairs = zip(frames.examples, result.prediction, strict=True)
        truth = np.concatenate([_box_labels(example.labels, found["boxes"]) for example, found in pairs])
        return truth if place == 0 else np.full_like(truth, UNKNOWN)

    def has_classes_of(self, result: Result) -> bool:
        """Whether the first set is labelled for the model's own task, in its own classes."""
        classes = len(self.class_names) or (0 if result.evidence is None else result.evidence.logits.shape[1])
        data = self.sets[0]
        return result.prediction is not None and data.task == self.task and 0 < len(data.class_names) == classes


def _frame_label(labels: Labels) -> int:
    if labels is None or isinstance(labels, int | np.integer):
        return int(labels or 0)
    values = labels.labels if isinstance(labels, Boxes) else labels
    return UNKNOWN if (values == UNKNOWN).any() else VOID if values.size and values.max() < 0 else 0


def _box_labels(labels: Labels, found: Tensor) -> np.ndarray:
    """A detection is unknown if the true box that it fits best is of an unknown class."""
    if not isinstance(labels, Boxes):
        return np.full(len(found), min(0, _frame_label(labels)))
    if not (labels.labels == UNKNOWN).any():
        return np.zeros(len(found), np.int64)
    from torchvision.ops import box_iou

    overlap, nearest = box_iou(found.cpu().float(), torch.as_tensor(labels.boxes).float()).max(1)
    return np.where((overlap.numpy() >= _SAME_OBJECT_IOU) & (labels.labels[nearest.numpy()] == UNKNOWN), UNKNOWN, 0)


def make_protocol(
    monitor: Watcher,
    data: Data,
    unknown: Sequence[Data] = (),
    encoding: str | None = None,
    hold_out: Iterable[Any] = (),
    ranking: bool = True,
) -> Protocol:
    """With `ranking`, sets that cannot hold both normals and unknowns are refused before any work."""
    task, names = monitor.task, monitor.class_names
    first_label = int(isinstance(monitor, Monitor) and monitor.adapter.wiring.family == "faster-rcnn")
    names = names[1:] if first_label and names and "background" in names[0] else names
    first = _open(data, task, encoding).holding_out(hold_out)
    if ranking and first.task is None and not unknown:
        raise InputError(
            f"{first.name} has no labels, so nothing in it is known to be unknown: "
            "add masks in labels/, or give a folder of unknown pictures with --unknown."
        )
    sets = [_in_own_classes(first, names) if first.task == task else first]
    for each in unknown:
        split = _open(each, task if task == "boxes" else None, encoding)
        # Results are keyed by name, so two sets must not share one.
        taken = any(split.name == other.name for other in sets)
        sets.append(replace(split, name=f"{split.name} ({len(sets) + 1})") if taken else split)
    if empty := [split.name for split in sets if not len(split)]:
        raise InputError(f"{empty[0]} holds no pictures: give a set that does.")
    if ranking and not unknown and not sets[0].unknown:
        raise InputError(f"Nothing in {first.name} is unknown: add a set with --unknown, or a class with --hold-out.")
    masked = all(split.task == "pixels" for split in sets)
    return Protocol(tuple(sets), "images" if task == "pixels" and not masked else task, task, names, first_label)


def labelled_for(monitor: Watcher, data: Data, encoding: str | None, hold_out: Iterable[Any]) -> Split:
    """A set to fit on. Where it has labels, what `evaluate` would count as unknown is marked so, and stays out."""
    hold_out = tuple(hold_out)
    split = _open(data, monitor.task if hold_out else None, encoding)
    return make_protocol(monitor, split, hold_out=hold_out if split.class_names else (), ranking=False).sets[0]


def _open(data: Data, task: Task | None, encoding: str | None) -> Split:
    return data if isinstance(data, Split) else open_split(os.fspath(data), encoding=encoding, task=task)


def _in_own_classes(split: Split, names: tuple[str, ...]) -> Split:
    """Numbered as the model numbers them. Classes that the model lacks become unknown."""
    own, labelled = set(names), set(split.class_names)
    if not own or not labelled or names == split.class_names:
        return split
    if own <= labelled or labelled <= own:
        return split.in_classes(names)
    note = "Its classes are named otherwise than the model's, so " + (
        "they are matched by position."
        if len(names) == len(split.class_names)
        else "the model's own accuracy is not measured."
    )
    return replace(split, notes=(*split.notes, note))
