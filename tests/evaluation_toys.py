"""Tiny labelled sets and models for the tests of evaluation."""

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve
from torch import nn

from oddlens import Monitor
from oddlens.data.splits import Entry, Split
from oddlens.evidence import UNKNOWN, VOID

CLASSES = ("red", "green", "blue")


def scene(random, size=(12, 16), unknown=True):
    """Noisy stripes of the three classes, a void row, and perhaps a grey unknown square."""
    labels = np.broadcast_to(np.arange(size[1]) * 3 // size[1], size).astype(np.int16)
    image = np.eye(3)[labels] * random.uniform(80, 200)
    if unknown:
        top, left = random.integers(1, 7, 2)
        image[top : top + 4, left : left + 4], labels[top : top + 4, left : left + 4] = 90, UNKNOWN
    labels[0] = VOID
    return (image + random.uniform(0, 55, image.shape)).astype(np.uint8), labels


def scenes(count, seed=0, name="scenes", **settings):
    random = np.random.default_rng(seed)
    entries = [Entry(f"{number}.png", *scene(random, **settings)) for number in range(count)]
    return Split(name, entries, "pixels", CLASSES, "grey squares")


def write_scenes(folder, split):
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    for example in split:
        Image.fromarray(example.image).save(folder / "images" / example.name)
        Image.fromarray(example.labels.astype(np.uint8)).save(folder / "labels" / example.name)
    (folder / "encoding.txt").write_text("red=0 green=1 blue=2 unknown=254 void=255")
    return folder


def segmenter(seed=0):
    """It gives each colour's class, with a little of its own."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Tanh(), nn.Dropout2d(0.2), nn.Conv2d(8, 3, 1))
    with torch.no_grad():
        model[0].weight[:3, :, 0, 0] += torch.eye(3)
        model[3].weight[:, :3, 0, 0] += 2 * torch.eye(3)
    return model.eval()


def classifier():
    return nn.Sequential(*segmenter()[:3], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)).eval()


def fitted(scores=("hybrid", "msp"), model=None):
    return Monitor(model or segmenter(), scores, class_names=CLASSES).fit(scenes(4, 9, unknown=False))


def oracle(normal, unknown):
    """scikit-learn's figures, under the keys of results.json."""
    normal, unknown = np.asarray(normal, np.float64), np.asarray(unknown, np.float64)
    scores, is_ood = np.append(normal, unknown), np.arange(len(normal) + len(unknown)) >= len(normal)

    def fpr(positive, values, rate):
        false, true, _ = roc_curve(positive, values, drop_intermediate=False)
        return false[np.argmax(true >= rate - 1e-12)]

    return {
        "auroc": roc_auc_score(is_ood, scores),
        "ap": average_precision_score(is_ood, scores),
        "ap_normal_positive": average_precision_score(~is_ood, -scores),
        "fpr95": fpr(is_ood, scores, 0.95),
        "fpr98": fpr(is_ood, scores, 0.98),
        "fpr95_normal_positive": fpr(~is_ood, -scores, 0.95),
        "normal_mean": normal.mean(),
        "unknown_mean": unknown.mean(),
    }


def arrays(split):
    return np.stack([example.image for example in split]), np.stack([example.labels for example in split])
