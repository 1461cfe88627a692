"""The table that chose the default score for pixels: python benchmarks/default_score.py [SCORE...]

It needs the models that recipes/camvid-study.toml and recipes/camvid-dinov2.toml train, and `oddlens demo`.
"""

import sys

import numpy as np
from timing import table

from oddlens.data.splits import open_split
from oddlens.evidence import UNKNOWN, VOID
from oddlens.loading import new_monitor
from oddlens.metrics import ood_metrics

CANDIDATES = ["default", "hybrid", "hybrid+gaussian", "energy", "mahalanobis", "vim", "knn", "prototypes"]
REAL = {"camvid/ood": ("data/camvid/ood", 6), "road-anomaly": ("data/road-anomaly", 1)}
MODELS = {
    "U-Net": ("runs/camvid-study/member-1", ("data/camvid/train", 12), REAL),
    "DINOv2": ("runs/camvid-dinov2", ("data/camvid/train", 12), REAL),
    "demo's U-Net": ("runs/demo/model", ("runs/demo/streets/train", 2), {"drawn": ("runs/demo/streets/test", 1)}),
}


def frames(path, every):
    return open_split(path)[::every]


def measure(monitor, split):
    """AP and FPR95 of each score, on every second row and column."""
    labels, scores = [], {name: [] for name in monitor.scores}
    for frame in split:
        own = frame.labels[::2, ::2]
        labels.append(own[own != VOID] == UNKNOWN)
        for name, score in monitor(frame.image).scores.items():
            scores[name].append(score[0, ::2, ::2].numpy()[own != VOID])
    found = [ood_metrics(np.concatenate(each), np.concatenate(labels)) for each in scores.values()]
    return [f"{100 * each.ap:.1f} / {100 * each.fpr95:.1f}" for each in found]


def main(scores):
    columns = {}
    for model, (spec, normal, sets) in MODELS.items():
        monitor = new_monitor(spec, scores).fit(frames(*normal))
        columns |= {f"{model}, {name}": measure(monitor, frames(*each)) for name, each in sets.items()}
    print(table(["AP / FPR95", *columns], zip((f"`{name}`" for name in scores), *columns.values(), strict=True)))


if __name__ == "__main__":
    main(sys.argv[1:] or CANDIDATES)
