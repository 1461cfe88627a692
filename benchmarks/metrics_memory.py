"""Streams 2 billion scores, and checks memory and error against exact counts: python benchmarks/metrics_memory.py"""

import resource
import time

import numpy as np

from oddlens.metrics import StreamingMetrics

FRAMES, PIXELS, UNKNOWN_PIXELS = 1000, 2048 * 1024, 5000


def frame(number):
    """Scores whose level drifts from frame to frame. The first pixels are the unknown ones."""
    random = np.random.default_rng(number)
    scores = random.standard_normal(PIXELS, np.float32) + np.float32(random.normal(0, 0.3))
    scores[:UNKNOWN_PIXELS] += 3
    return scores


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
    normals = FRAMES * (PIXELS - UNKNOWN_PIXELS)
    caught = counts[::-1].cumsum()[::-1]
    precision = caught / (caught + normals - under)
    return np.average((under + through) / 2 / normals, weights=counts), np.average(precision, weights=counts)


if __name__ == "__main__":
    is_ood = np.arange(PIXELS) < UNKNOWN_PIXELS
    before, spent = peak_megabytes(), 0.0
    stream = StreamingMetrics()
    for number in range(FRAMES):
        scores = frame(number)
        start = time.perf_counter()
        stream.update(scores, is_ood)
        spent += time.perf_counter() - start
    found = stream.compute()
    print(f"{FRAMES * PIXELS:,} pixels in {spent:.0f} s; peak memory grew by {peak_megabytes() - before:.0f} MB")
    for name, truth in zip(("auroc", "ap"), exact(), strict=True):
        value, bound = getattr(found, name), getattr(found, f"{name}_error")
        print(f"{name} {value:.7f}, exact {truth:.7f}: off by {abs(value - truth):.1e}, stated bound {bound:.1e}")
