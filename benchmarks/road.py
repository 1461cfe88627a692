"""The tables of docs/road.md: python benchmarks/road.py [MONITOR] [--ablation]"""

import argparse
import copy
from collections import Counter

import numpy as np
from timing import table

import oddlens
from oddlens.data.splits import open_split
from oddlens.evidence import UNKNOWN, VOID
from oddlens.metrics import StreamingMetrics
from oddlens.refine import FeatureSmoothing, GuidedUpsampling
from oddlens.scores import Refined

SETS = ("road-anomaly", "smiyc-anomaly", "smiyc-obstacle", "camvid/ood")


def ablations(score):
    context = score.steps[0]
    variants = {"the fixed rule alone": {"trust": 0.0, "small": -1e3}, "with the network": {"small": -1e3}}
    contexts = {name: copy.deepcopy(context) for name in variants}
    for name, settings in variants.items():
        vars(contexts[name]).update(settings)
    return {
        "all of it": score,
        "prototypes": score.score,
        "affinity and guided upsampling": Refined(score.score, [FeatureSmoothing(), GuidedUpsampling()]),
        **{f"context: {name}": Refined(score.score, [each]) for name, each in contexts.items()},
        "context: with the probe": Refined(score.score, [context]),
        "context and guided upsampling": Refined(score.score, [context, GuidedUpsampling()]),
    }


def count_decisions(monitor, result, labels):
    """An object is true if it overlaps an unknown pixel, and false if it lies mostly on normal ones."""
    counts = Counter(frames=1, alarms=int(result.alarm), unfamiliar=int(result.unfamiliar))
    for found in monitor.objects(result)[0]:
        left, top, right, bottom = found.box
        under = labels[top:bottom, left:right][found.mask]
        hit, normal = int((under == UNKNOWN).sum()), int((under > VOID).sum())
        counts.update(outlined=hit + normal, hit=hit, false=int(not hit and normal > len(under) / 2))
        counts["found"] |= hit > 0
    counts["unknown"] = int((labels == UNKNOWN).sum())
    return counts


def measure(monitor, name):
    streams, counts = {score: StreamingMetrics() for score in monitor.scores}, Counter()
    for example in open_split(f"data/{name}"):
        result, labels = monitor(example.image), np.asarray(example.labels)
        counts.update(count_decisions(monitor, result, labels))
        for score, stream in streams.items():
            stream.update(result.scores[score][0].numpy()[labels != VOID], labels[labels != VOID] == UNKNOWN)
    return streams, counts


def decision_row(name, counts):
    shares = [f"{counts[key]} of {counts['frames']}" for key in ("found", "alarms", "unfamiliar")]
    f1 = f"{200 * counts['hit'] / (counts['outlined'] + counts['unknown']):.1f}" if counts["unknown"] else ""
    return name, *shares, f1, f"{counts['false'] / counts['frames']:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("monitor", nargs="?", default="road")
    parser.add_argument("--ablation", action="store_true")
    arguments = parser.parse_args()
    monitor = oddlens.load(arguments.monitor)
    whole = monitor.scores
    monitor.scores = ablations(*whole.values()) if arguments.ablation else whole
    found = {name: measure(monitor, name) for name in SETS}
    figures = {score: [streams[score].compute() for streams, _ in found.values()] for score in monitor.scores}
    rows = [[score, *(f"{100 * m.ap:.1f} / {100 * m.fpr95:.2f}" for m in row)] for score, row in figures.items()]
    print(table(["AP / FPR95", *SETS], rows), end="\n\n", flush=True)
    monitor.scores = whole
    found["camvid/test"] = measure(monitor, "camvid/test")
    header = ["set", "object on the unknown", "alarm", "unfamiliar", "pixel F1", "false objects a frame"]
    print(table(header, [decision_row(name, counts) for name, (_, counts) in found.items()]))


if __name__ == "__main__":
    main()
