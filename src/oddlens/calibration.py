"""Running a monitor over normal frames to find its threshold."""

from typing import Any

import torch

from oddlens import distributed
from oddlens.batches import batch_pixels, batches
from oddlens.data.splits import Split
from oddlens.decisions import LOWEST, Decision, Signs, Unit, decide, needed_for, require_enough
from oddlens.errors import InputError, unknown_name
from oddlens.evidence import UNKNOWN, Evidence
from oddlens.sample import Sample
from oddlens.watcher import Watcher

_PIXELS = 1_000_000


def find_decision(monitor: Watcher, normal: Any, false_alarms: float, per: Unit) -> Decision:
    if per not in ("frame", "pixel"):
        raise unknown_name("unit of the budget", per, ("frame", "pixel"))
    if per == "pixel" and monitor.task != "pixels":
        raise InputError("Only a segmenter can have a budget per pixel: use the budget per frame.")
    needed = needed_for(false_alarms)
    if per == "frame" and isinstance(normal, Split):
        require_enough(len(normal), false_alarms, per)
    pixels = Sample(max(_PIXELS, min(100 * needed, 50 * _PIXELS)))
    rows: list[list[float]] = []
    for batch in batches(normal, batch_pixels(monitor.device), "Calibrating"):
        if batch.labels is not None and (batch.labels == UNKNOWN).any():
            raise InputError(f"Image {batch.numbers[0]} is labelled as holding something unknown: use normal frames.")
        result = monitor(batch.pictures)
        rows += torch.stack(result.signs, 1).tolist()
        if per == "pixel":
            scores = result.watched[:, None]
            pixels.add(Evidence(scores, scores[:, :0]), batch.numbers, keep=scores > LOWEST)
    rows = [row for share in distributed.gather(rows) for row in share]
    if not rows:
        raise InputError("There are no frames to calibrate on: give a folder, a Dataset or batches that hold some.")
    signs = Signs(*torch.tensor(rows).T)
    if per == "frame":
        return decide(signs, false_alarms, earlier=monitor.decision)
    pixels.merge_processes()
    return decide(signs, false_alarms, pixels.evidence.features[:, 0], monitor.decision)
