"""Chooses a single-pass configuration for the high-recall tail, on frames that the study does not report.

    python benchmarks/study_tail.py            # the choice, on camvid/val and camvid/train
    python benchmarks/study_tail.py --control  # the ensemble with the chosen refinement, on the reported frames

Both need the members that `oddlens train recipes/camvid-study.toml` trains.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from oddlens import Evidence
from oddlens.data.splits import Entry, open_split
from oddlens.evaluation import Ensemble, evaluate, with_scores
from oddlens.evaluation.baselines import Answer
from oddlens.evidence import VOID
from oddlens.loading import new_monitor
from oddlens.report.tables import Table
from oddlens.scores import make_score
from oddlens.training.augment import paste, read_cutouts
from oddlens.training.schema import Outliers

GROUND = "ground:road=3,pavement=4"
STEPS = f"dilate+{GROUND}+gaussian:sigma=5"
CHOSEN_STEPS = f"dilate+{GROUND},weight=1+gaussian:sigma=5"
CANDIDATES = [
    "hybrid",
    "hybrid+gaussian:sigma=5",
    f"hybrid+{STEPS}",
    f"hybrid:rank=4+{STEPS}",
    f"default+{STEPS}",
    "dropout-vim",
    "dropout-vim+crf",
    "dropout-vim+gaussian:sigma=5",
    "dropout-vim+dilate+gaussian:sigma=5",
    f"dropout-vim+{CHOSEN_STEPS}",
    f"dropout-vim+{STEPS}",
    f"dropout-vim+dilate:reach=2+{GROUND}+gaussian:sigma=7",
    f"dropout-vim+{GROUND}+gaussian:sigma=5",
]


def camvid(part):
    return open_split(f"data/camvid/{part}", hold_out=["pedestrian", "bicyclist"])


def with_pasted_objects(split):
    """Two COCO objects in the lower two thirds of each frame are its only unknowns."""
    torch.manual_seed(0)
    cutouts, entries = read_cutouts(Outliers(path=Path("data/coco-unknown/instances.json"))), []
    for example in split:
        labels = example.labels.clip(VOID)
        for _ in range(2):
            paste(torch.from_numpy(example.image[120:]), torch.from_numpy(labels[120:]), cutouts)
        entries.append(Entry(example.name, example.image, labels))
    return replace(split, name="pasted", entries=entries)


def choose(members):
    val, train = camvid("val"), camvid("train")
    monitor = with_scores(members[0], CANDIDATES, val)
    sets = val[::2], train[::6], with_pasted_objects(replace(val, entries=[*val.entries[1::4], *train.entries[3::10]]))
    found = [evaluate(monitor, each, baselines=[Ensemble(members)]).scores for each in sets]
    keys = ("auroc", "fpr95", "fpr98")
    rows = [{"score": name} | {key: np.mean([each[name][key] for each in found]) for key in keys} for name in found[0]]
    print(Table.of(["score"], keys, sorted(rows, key=lambda row: row["fpr95"] + row["fpr98"])))


class RefinedEnsemble(Ensemble):
    """The ensemble's entropy, standardised on camvid/val, through the same steps."""

    def __init__(self, members, steps):
        super().__init__(members)
        self.refined = make_score(f"entropy+{steps}")
        with torch.no_grad():
            normal = [self.entropy(torch.from_numpy(example.image)[None])[0] for example in camvid("val")[::3]]
        self.deviation = torch.cat(normal).std()

    def entropy(self, pictures):
        scores, logits = super().__call__(pictures)
        return scores["ensemble-entropy"], Evidence(logits, logits)

    def __call__(self, pictures):
        entropy, evidence = self.entropy(pictures)
        return Answer({"refined ensemble": self.refined.refine(entropy / self.deviation, evidence, None)})


def control(members):
    monitor, baselines = with_scores(members[0], ["entropy"]), [RefinedEnsemble(members, CHOSEN_STEPS)]
    found = evaluate(monitor, camvid("test"), "data/camvid/ood", baselines=baselines).scores["refined ensemble"]
    print(Table.of(["set"], ("auroc", "ap", "fpr95", "fpr98"), ({"set": k} | v for k, v in found["sets"].items())))


if __name__ == "__main__":
    members = [new_monitor(f"runs/camvid-study/member-{number}") for number in (1, 2, 3)]
    (control if "--control" in sys.argv else choose)(members)
