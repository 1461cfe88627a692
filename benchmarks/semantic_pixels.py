"""The per-pixel table of docs/semantic-energy.md. It trains the models that are missing."""

import json

import torch
from semantic_common import ROOT, percent, print_header, print_row, remembering, trained

from oddlens import Monitor
from oddlens.data.splits import open_split
from oddlens.evidence import UNKNOWN, VOID
from oddlens.metrics import ood_metrics
from oddlens.models import load_checkpoint

RECIPE = ROOT / "recipes/camvid-outliers.toml"
FITTING_EVERY = 12
# Every third frame of camvid/ood, and all of the others.
SETS = {"camvid/ood": 3, "road-anomaly": 1, "smiyc-anomaly": 1}
SCORES = {
    "plain": ["energy", "semantic-energy", "hybrid"],
    "cfl": ["semantic-energy"],
    "synthesised": ["energy"],
    "pasted-uniform": ["energy"],
    "pasted-energy": ["energy", "hybrid"],
    "pasted-se": ["semantic-energy"],
    "pasted-cfl-se": ["semantic-energy"],
}


def main() -> None:
    fitting, forward = open_split(trained(RECIPE).data.train)[::FITTING_EVERY], None
    runs = {method: trained(RECIPE, method) for method in SCORES}
    sets = {name: list(open_split(ROOT / "data" / name)[::every]) for name, every in SETS.items()}
    print_header("Method", "Score", *sets, "mIoU")
    for method, run in runs.items():
        saved = load_checkpoint(run.out / "model.safetensors")
        saved.model.backbone.forward = forward = forward or remembering(saved.model.backbone)
        monitor = Monitor(saved.model, SCORES[method], preprocess=saved.preprocess).fit(fitting)
        cells = {name: [] for name in SCORES[method]}
        for frames in sets.values():
            labels = torch.cat([torch.as_tensor(frame.labels).flatten() for frame in frames])
            maps, labelled = [monitor(frame.image).scores for frame in frames], labels != VOID
            for name, row in cells.items():
                scores = torch.cat([each[name].flatten() for each in maps])
                found = ood_metrics(scores[labelled], labels[labelled] == UNKNOWN)
                row.append(f"{percent(found.ap)} / {percent(found.fpr95)}")
        for name, row in cells.items():
            print_row(method, name, *row, percent(json.loads((run.out / "metrics.json").read_text())["miou"]))


if __name__ == "__main__":
    main()
