"""Evaluates 2 billion pixels, and checks memory and error against exact counts: python benchmarks/metrics_memory.py"""

import itertools
import resource
import time

import numpy as np
import torch

from oddlens.data.splits import Entry, Split
from oddlens.decisions import Signs
from oddlens.evaluation import evaluate
from oddlens.evidence import UNKNOWN
from oddlens.result import Result
from oddlens.watcher import Watcher

FRAMES, SIZE, UNKNOWN_PIXELS = 1000, (1024, 2048), 5000
NOISE = np.random.default_rng(0).standard_normal(SIZE[0] * SIZE[1], np.float32)


def frame(number):
    """Scores whose level and spread drift from frame to frame. The first pixels are the unknown ones."""
    random = np.random.default_rng(number)
    scores = NOISE * np.float32(random.uniform(0.8, 1.2)) + np.float32(random.normal(0, 0.3))
    scores[:UNKNOWN_PIXELS] += 3
    return scores


class Drifting(Watcher):
    """Stands for a model that needs no memory, so that all growth is the evaluation's."""

    task = "pixels"

    def __init__(self):
        self.numbers = itertools.count()

    def respond(self, pictures):
        score = torch.from_numpy(frame(next(self.numbers))).view(1, *SIZE)
        return Result({"drift": score}, None, None, None, Signs(*torch.zeros(3, 1)), score)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def exact():
    """Keeps every unknown score, and counts the normals under and at each one, a hundred million at a time."""
    thresholds, counts = np.unique([frame(n)[:UNKNOWN_PIXELS].copy() for n in range(FRAMES)], return_counts=True)
    under, through = np.zeros((2, len(thresholds)), np.int64)
    for start in range(0, FRAMES, 50):
        normal = np.concatenate([frame(n)[UNKNOWN_PIXELS:] for n in range(start, start + 50)])
        normal.sort()
        under += normal.searchsorted(thresholds)
        through += normal.searchsorted(thresholds, "right")
    normals = FRAMES * (len(NOISE) - UNKNOWN_PIXELS)
    caught = counts[::-1].cumsum()[::-1]
    precision = caught / (caught + normals - under)
    return np.average((under + through) / 2 / normals, weights=counts), np.average(precision, weights=counts)


if __name__ == "__main__":
    labels = np.where(np.arange(len(NOISE)) < UNKNOWN_PIXELS, UNKNOWN, 0).astype(np.int16).reshape(SIZE)
    data = Split("drift", [Entry("frame", np.ones((*SIZE, 3), np.uint8), labels)] * FRAMES, "pixels", unknown="a strip")
    before = peak_megabytes()
    for count in (FRAMES // 10, FRAMES):
        start = time.process_time()
        found = evaluate(Drifting(), data[:count]).scores["drift"]["sets"]["drift"]
        print(
            f"{count * len(NOISE):,} pixels: {time.process_time() - start:.1f} s of CPU time; "
            f"peak memory {peak_megabytes():.0f} MB, up from {before:.0f} MB"
        )
    for name, truth in zip(("auroc", "ap"), exact(), strict=True):
        value, bound = found[name], found[f"{name}_error"]
        print(f"{name} {value:.7f}, exact {truth:.7f}: off by {abs(value - truth):.1e}, stated bound {bound:.1e}")
