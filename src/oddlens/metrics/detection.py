"""Mean average precision of a detector, by pycocotools."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from oddlens.errors import InputError, import_extra


def mean_average_precision(
    predictions: Sequence[Mapping[str, Any]], truths: Sequence[Mapping[str, Any]]
) -> dict[str, float]:
    """`map` (IoU 0.5 to 0.95) and `map50`, as fractions.

    Each image has one mapping of `boxes` (x1, y1, x2, y2) and `labels`, with `scores` for predictions and optionally
    `ignored` for truths. True boxes with a negative label are left out.
    """
    coco, cocoeval = import_extra("pycocotools.coco", "detection"), import_extra("pycocotools.cocoeval", "detection")
    wanted, found = _annotations(truths), _annotations(predictions)
    if all(box["iscrowd"] for box in wanted):
        raise InputError("There are no true boxes of known classes, so mAP is undefined: check the annotations.")
    images = [{"id": number} for number in range(len(truths))]
    categories = [{"id": label} for label in sorted({box["category_id"] for box in wanted})]
    with redirect_stdout(io.StringIO()):
        indexes = coco.COCO(), coco.COCO()
        for index, boxes in zip(indexes, (wanted, found), strict=True):
            index.dataset = {"images": images, "categories": categories, "annotations": boxes}
            index.createIndex()
        judge = cocoeval.COCOeval(*indexes, "bbox")
        # Only the figures over all sizes are wanted.
        judge.params.areaRng, judge.params.areaRngLbl = judge.params.areaRng[:1], judge.params.areaRngLbl[:1]
        judge.evaluate()
        judge.accumulate()
    precision = np.ma.masked_less(judge.eval["precision"][..., 0, -1], 0)
    return {"map": float(precision.mean()), "map50": float(precision[0].mean())}


def _annotations(images: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for image_id, image in enumerate(images):
        for place, ((x1, y1, x2, y2), label) in enumerate(
            zip(image["boxes"].tolist(), image["labels"].tolist(), strict=True)
        ):
            if label >= 0:
                row = {"id": len(rows) + 1, "image_id": image_id, "category_id": label, "area": (x2 - x1) * (y2 - y1)}
                row["bbox"] = [x1, y1, x2 - x1, y2 - y1]
                row["score"] = float(image["scores"][place]) if "scores" in image else 1.0
                row["iscrowd"] = int("ignored" in image and image["ignored"][place])
                rows.append(row)
    return rows
