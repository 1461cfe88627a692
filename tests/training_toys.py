"""Tiny data sets whose classes are colours, and a recipe for each kind of job."""

import json

import numpy as np
from PIL import Image

COLOURS = np.array([(220, 40, 40), (40, 200, 60), (50, 60, 230)])
NAMES = ("red", "green", "blue")
TINY_VIT = 'backbone = { name = "test_vit.r160_in1k", pretrained = false }'
RECIPES = {
    "unet": """
        task = "segmenter"
        batch_size = 3
        model = { kind = "UNet", widths = [4, 8] }
        data = { train = "masks", test = "masks", balance_classes = true }
        """,
    "patches": f"""
        task = "segmenter"
        batch_size = 33
        model = {{ kind = "BackboneSegmenter", hidden = 16, {TINY_VIT} }}
        preprocess.size = [128, 128]
        data = {{ train = "masks", test = "masks" }}
        """,
    "wrn": """
        task = "classifier"
        batch_size = 9
        model = { kind = "WideResNet", depth = 10, widen = 1, stem_stride = 2 }
        data = { train = "classes", test = "classes", shift = 1 }
        """,
    "pooled": f"""
        task = "classifier"
        batch_size = 9
        model = {{ kind = "BackboneClassifier", hidden = 16, {TINY_VIT} }}
        data = {{ train = "classes", test = "classes" }}
        """,
    "detector": f"""
        task = "detector"
        batch_size = 3
        model = {{ kind = "BackboneDetector", hidden = 32, proposals = 8, {TINY_VIT} }}
        preprocess.size = [96, 96]
        data = {{ train = "boxes/train.json", test = "boxes/train.json" }}
        """,
}
SHARED = """
    out = "out"
    steps = 4
    outlier_batch_size = 4
    optimizer.learning_rate = 0.01
    outliers.path = "noise"
    """


def _save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).save(path)


def write_toys(folder):
    rng = np.random.default_rng(0)
    images, boxes = [], []
    for number in range(6):
        label, (left, top) = 1 + number % 2, rng.integers(2, 12, 2).tolist()
        mask = np.zeros((32, 32), int)
        mask[top : top + 18, left : left + 18] = label
        frame = COLOURS[mask] + rng.normal(0, 10, (32, 32, 3))
        mask[0] = 255
        _save(folder / f"masks/images/{number}.png", frame)
        _save(folder / f"masks/labels/{number}.png", mask)
        _save(folder / f"boxes/images/{number}.png", frame)
        images.append({"id": number, "file_name": f"{number}.png", "width": 32, "height": 32})
        boxes.append({"id": number, "image_id": number, "category_id": label, "bbox": [left, top, 18, 18]})
    (folder / "masks/encoding.txt").write_text("red=0 green=1 blue=2 void=255")
    categories = [{"id": label, "name": NAMES[label]} for label in (1, 2)]
    coco = {"images": images, "annotations": boxes, "categories": categories}
    (folder / "boxes/train.json").write_text(json.dumps(coco))
    for number in range(18):
        _save(
            folder / f"classes/{NAMES[number % 3]}/{number}.png", COLOURS[number % 3] + rng.normal(0, 20, (16, 16, 3))
        )
        _save(folder / f"noise/kind{number % 6}/{number}.png", rng.integers(0, 256, 3) + rng.normal(0, 60, (16, 16, 3)))
    (folder / "shared.toml").write_text(SHARED)
    for name, text in RECIPES.items():
        (folder / f"{name}.toml").write_text(f'base = "shared.toml"\n{text}')
    return folder
