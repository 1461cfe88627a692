"""All that one pass over the sets leaves behind. It is bounded, and the records of several processes merge exactly."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from oddlens import distributed
from oddlens.evaluation.gallery import Gallery
from oddlens.evaluation.geometry import ROWS
from oddlens.evaluation.protocol import Frames, Protocol
from oddlens.evaluation.quality import Quality
from oddlens.evaluation.tally import ScoreTally
from oddlens.evidence import UNKNOWN, VOID
from oddlens.result import Result
from oddlens.sample import Sample
from oddlens.watcher import stretch

_GREY = np.array([0.299, 0.587, 0.114]) / 255


class Record:
    def __init__(self, protocol: Protocol) -> None:
        frames = sum(map(len, protocol.sets))
        self.tallies = [ScoreTally() for _ in protocol.sets]
        self.quality, self.gallery = Quality(), Gallery()
        self.normal_rows, self.unknown_rows = Sample(ROWS), [Sample(ROWS) for _ in protocol.sets]
        # Each frame is filled in by one process, so these add up.
        self.looks = np.zeros((frames, 2))  # brightness and contrast
        self.frame_truth, self.alarms = np.zeros((2, frames), np.int64)

    def add(self, protocol: Protocol, place: int, frames: Frames, result: Result, scores: Mapping[str, Tensor]) -> None:
        """`scores` have the shape of `protocol.truth`."""
        truth, tally, prefix = protocol.truth(place, frames, result), self.tallies[place], protocol.sets[place].name
        if protocol.level == "pixels":
            for image, (number, example) in enumerate(zip(frames.numbers, frames.examples, strict=True)):
                maps = {name: score[image] for name, score in scores.items()}
                tally.add_frame(number, maps, truth[image])
                self.gallery.add_frame(number, f"{prefix}/{example.name}", example.image, maps, truth[image])
        else:
            owners, boxes = np.arange(len(frames.numbers)), None
            if protocol.level == "boxes":
                owners = owners.repeat([len(found["boxes"]) for found in result.prediction])
                boxes = torch.cat([found["boxes"] for found in result.prediction])
            tally.add_items(np.array(frames.numbers, np.int32)[owners], scores, truth)
            self.gallery.add_items(prefix, frames, owners, next(iter(scores.values())), truth, boxes)
        if result.evidence is not None and protocol.level == protocol.task:
            self._sample(protocol, place, frames, result, torch.from_numpy(truth))
        step = max(1, min(frames.pictures.shape[1:3]) // 64)
        grey = frames.pictures.numpy()[:, ::step, ::step] @ _GREY
        self.looks[frames.numbers] = np.stack([grey.mean((1, 2)), grey.std((1, 2))], 1)
        if result.alarm is not None:
            self.frame_truth[frames.numbers] = protocol.frame_truth(place, frames)
            self.alarms[frames.numbers] = result.alarm.cpu().numpy()

    def _sample(self, protocol: Protocol, place: int, frames: Frames, result: Result, truth: Tensor) -> None:
        evidence, numbers = result.evidence, frames.numbers
        assert evidence is not None
        if protocol.level == "pixels":
            truth = stretch(truth, (evidence.features.shape[2], evidence.features.shape[3]))
        elif protocol.level == "boxes":
            # A row's number picks it for the sample, so it must be its own, however the frames are batched.
            counts = [len(found["boxes"]) for found in result.prediction]
            numbers = [
                4096 * number + box for number, count in zip(numbers, counts, strict=True) for box in range(count)
            ]
        if (truth > VOID).any():
            labelled = protocol.level != "boxes" and protocol.has_classes_of(result)
            self.normal_rows.add(evidence, numbers, truth if labelled else None, truth > VOID)
        if (truth == UNKNOWN).any():
            self.unknown_rows[place].add(evidence, numbers, keep=truth == UNKNOWN)

    def merge_processes(self) -> Self:
        """Become the record of every process's frames."""
        self.quality.finish()
        for rows in (self.normal_rows, *self.unknown_rows):
            rows.merge_processes()
        # Every process merges in the same order, and so gets the same sums.
        first, *others = distributed.gather((self.tallies, self.quality, self.gallery))
        self.tallies, self.quality, self.gallery = first
        for tallies, quality, gallery in others:
            self.tallies = [own.merge(more) for own, more in zip(self.tallies, tallies, strict=True)]
            self.quality.merge(quality)
            self.gallery.merge(gallery)
        self.looks, self.frame_truth, self.alarms = (
            np.sum(distributed.gather(part), 0) for part in (self.looks, self.frame_truth, self.alarms)
        )
        return self
