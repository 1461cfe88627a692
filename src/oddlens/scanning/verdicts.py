"""What the monitor says of each frame."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch

from oddlens.batches import batch_pixels, runs
from oddlens.decisions import LOWEST
from oddlens.errors import ModelError
from oddlens.objects import Finding, class_name
from oddlens.result import Result
from oddlens.scanning.frames import Frame
from oddlens.scanning.lanes import in_lanes
from oddlens.scanning.streaks import Streaks
from oddlens.watcher import Watcher

# Each lane holds a frame's activations, so these bound the memory.
_MOST_LANES, _MOST_LANE_PIXELS = 4, 13_000_000


@dataclass(frozen=True)
class Verdict:
    """A frame that could not be judged raises the alarm, so that a failure never reads as "all clear"."""

    frame: Frame
    alarm: bool | None = True
    unfamiliar: bool | None = None
    peak: float | None = None
    objects: list[Finding] = field(default_factory=list)
    score: np.ndarray | None = None  # a segmenter's map
    answer: dict[str, Any] = field(default_factory=dict)  # a classifier's class, or a detector's boxes

    def row(self) -> dict[str, Any]:
        frame = self.frame
        row: dict[str, Any] = {"source": str(frame.source.path)}
        if frame.seconds is not None:
            row |= {"frame": frame.place[1], "seconds": round(frame.seconds, 6)}
        row |= {"alarm": self.alarm, "objects": [finding.record() for finding in self.objects]}
        if frame.error is not None:
            return row | {"error": frame.error}
        return row | {"unfamiliar": self.unfamiliar, "peak": self.peak} | self.answer


def judge(monitor: Watcher, frames: Iterable[Frame], on_road: bool, consecutive: int) -> Generator[Verdict]:
    streaks = Streaks()
    pictures = ((torch.empty(0) if frame.pixels is None else frame.pixels, frame) for frame in frames)
    batches = ([frame for _, frame in run] for run in runs(pictures, batch_pixels(monitor.device)))
    work = partial(_judge_batch, on_road=on_road)
    for huge, alike in groupby(batches, _is_huge):
        with closing(in_lanes(monitor, work, alike, most=1 if huge else _MOST_LANES)) as judged:
            for verdict in chain.from_iterable(judged):
                if consecutive > 1 and verdict.frame.error is None:
                    verdict = _confirmed(verdict, streaks, consecutive)
                if verdict.frame.wanted:
                    yield verdict


def _is_huge(batch: list[Frame]) -> bool:
    return batch[0].pixels is not None and batch[0].pixels.shape[:2].numel() > _MOST_LANE_PIXELS


def _judge_batch(monitor: Watcher, frames: list[Frame], on_road: bool) -> list[Verdict]:
    if frames[0].pixels is None:
        return [Verdict(frame) for frame in frames]
    try:
        result = monitor([frame.pixels for frame in frames])
    except ModelError as error:
        if len(frames) == 1:
            return [Verdict(replace(frames[0], error=f"{frames[0].source.path}: {error}"))]
        return [verdict for frame in frames for verdict in _judge_batch(monitor, [frame], on_road)]
    verdicts = [
        Verdict(frame, None, peak=peak if peak > LOWEST else None, **_details(monitor, result, index))
        for index, (frame, peak) in enumerate(zip(frames, result.signs.peak.tolist(), strict=True))
    ]
    if result.alarm is None or result.unfamiliar is None:
        return verdicts
    return [
        replace(verdict, alarm=odd or bool(found) if on_road else alarm, unfamiliar=odd, objects=found)
        for verdict, alarm, odd, found in zip(
            verdicts, result.alarm.tolist(), result.unfamiliar.tolist(), monitor.objects(result, on_road), strict=True
        )
    ]


def _details(monitor: Watcher, result: Result, index: int) -> dict[str, Any]:
    if monitor.task == "pixels":
        return {"score": result.score[index].cpu().numpy()}
    if result.prediction is None:
        return {}
    if monitor.task == "images":
        return {"answer": {"class": class_name(int(result.prediction[index]), monitor.class_names)}}
    columns = [result.prediction[index][key].tolist() for key in ("boxes", "labels", "scores")]
    boxes = [
        {"box": [*map(round, box)], "class": class_name(label, monitor.class_names), "confidence": p, "score": score}
        for box, label, p, score in zip(*columns, result.score[index].tolist(), strict=True)
    ]
    return {"answer": {"boxes": boxes}}


def _confirmed(verdict: Verdict, streaks: Streaks, consecutive: int) -> Verdict:
    """An unfamiliar scene raises the alarm at once. A classifier's one "object" is the whole frame."""
    assert verdict.frame.pixels is not None
    height, width = verdict.frame.pixels.shape[:2]
    whole = [(0, 0, width, height)] if verdict.alarm and not verdict.unfamiliar else []
    lengths = streaks.update(verdict.frame.place, [found.box for found in verdict.objects] or whole, max(height, width))
    kept = [found for found, length in zip(verdict.objects, lengths, strict=False) if length >= consecutive]
    return replace(verdict, alarm=verdict.unfamiliar or max(lengths, default=0) >= consecutive, objects=kept)
