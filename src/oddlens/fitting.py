"""Which rows of a batch enter the fit, and with which class."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from oddlens.adapters import Output
from oddlens.batches import Batch
from oddlens.errors import InputError, ModelError
from oddlens.evidence import UNKNOWN
from oddlens.sample import Sample
from oddlens.watcher import stretch


def offer(sample: Sample, batch: Batch, inputs: Tensor, output: Output, class_names: Sequence[str] | None) -> None:
    """`class_names` are those of the data's labels, or None if the labels are the model's own class numbers."""
    evidence, labels = output.evidence, batch.labels
    if not all(values.sum(dtype=torch.float32).isfinite() for values in (inputs, evidence.logits)):
        raise ModelError(f"Image {batch.numbers[0]} or the model's output on it holds NaN or infinity: check both.")
    normal = torch.ones(len(batch.numbers), dtype=torch.bool)
    if labels is not None:
        # Labels of another task can still say that an image is not normal.
        normal = ~(labels == UNKNOWN).reshape(len(labels), -1).any(1)
    if output.boxes is not None:
        counts = [len(found["labels"]) for found in output.boxes]
        for number, own, wanted in zip(batch.numbers, torch.arange(len(evidence)).split(counts), normal, strict=True):
            if wanted and len(own):
                sample.add(evidence[own].map(lambda rows: rows.T[None]), [number])
        return
    grid, classes = evidence.logits.shape[2:], evidence.logits.shape[1]
    if labels is None or labels.ndim != 1 + len(grid):
        sample.add(evidence, batch.numbers, keep=normal.reshape(-1, *[1] * len(grid)).expand(-1, *grid))
        return
    # Labels in other classes than the model's still tell known from void and unknown.
    own_classes = classes > 0 and (class_names is None or len(class_names) == classes)
    known = (labels >= 0) & (labels < classes) if own_classes else labels >= 0
    if grid:
        size = batch.pictures.shape[1:3] if batch.pictures.dtype == torch.uint8 else batch.pictures.shape[2:]
        if labels.shape[1:] != size:
            raise InputError(
                f"Image {batch.numbers[0]} is {tuple(size)} and its mask {tuple(labels.shape[1:])}: give equal sizes."
            )
        known = known & (labels != 255) if class_names is None and not own_classes else known
        # A cell that holds even one void or unknown pixel stays out.
        known = F.adaptive_max_pool2d((~known).float(), (grid[0], grid[1])) == 0
        labels = stretch(labels, (grid[0], grid[1]))
    elif own_classes and labels.max() >= classes:
        raise InputError(f"Label {int(labels.max())} is beyond the model's {classes} classes: number them from 0.")
    sample.add(evidence, batch.numbers, labels if own_classes else None, known)
