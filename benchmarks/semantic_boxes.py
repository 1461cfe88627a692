"""The detection table of docs/semantic-energy.md. It trains the models that are missing."""

import json

import torch
from semantic_common import ROOT, percent, print_header, print_row, remembering, trained

from oddlens import Monitor
from oddlens.data.splits import open_split
from oddlens.metrics import ood_metrics
from oddlens.models import load_checkpoint

RECIPE = ROOT / "recipes/voc-detector.toml"
FITTING_EVERY = 2
SCORES = {
    None: ["msp", "energy"],
    "softmax": ["msp", "energy"],
    "energy": ["energy"],
    "se": ["semantic-energy"],
    "cfl-se": ["semantic-energy", "default"],
}


def main() -> None:
    runs = {method: trained(RECIPE, method) for method in SCORES}
    fitting, normal = open_split(runs[None].data.train)[::FITTING_EVERY], open_split(runs[None].data.test)
    unknown, forward = open_split(ROOT / "data/coco-unknown"), None
    print_header("Fine-tuning", "Score", "FPR95", "AUROC", "AUPR", "mAP50", "mAP", "Boxes: VOC, COCO")
    for method, run in runs.items():
        saved = load_checkpoint(run.out / "model.safetensors")
        saved.model.backbone.forward = forward = forward or remembering(saved.model.backbone)
        monitor = Monitor(saved.model, SCORES[method], preprocess=saved.preprocess).fit(fitting)
        results = [[monitor(example.image).scores for example in split] for split in (normal, unknown)]
        quality = json.loads((run.out / "metrics.json").read_text())
        for name in SCORES[method]:
            known, others = (torch.cat([scores[name][0] for scores in part]) for part in results)
            found = ood_metrics(torch.cat([known, others]), torch.arange(len(known) + len(others)) >= len(known))
            figures = found.fpr95_normal_positive, found.auroc, found.ap, quality["map50"], quality["map"]
            print_row(method or "none", name, *map(percent, figures), f"{len(known)}, {len(others)}")


if __name__ == "__main__":
    main()
