"""Detectors: one row of evidence for each box that the model keeps, without the background logit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from oddlens.adapters.base import Adapter, Output, recording, submodule
from oddlens.evidence import Evidence


@contextmanager
def _zeroed(owner: Any, setting: str) -> Iterator[None]:
    before = getattr(owner, setting)
    setattr(owner, setting, 0.0)
    try:
        yield
    finally:
        setattr(owner, setting, before)


def find_roi_heads(model: nn.Module) -> Any:
    return next(
        (part for part in model.modules() if hasattr(part, "box_predictor") and hasattr(part, "box_coder")), None
    )


class FasterRCNNAdapter(Adapter):
    """NMS forgets which proposal a box came from, so each box is matched to the one that decodes to it."""

    def keeping_every_box(self) -> Any:
        return _zeroed(find_roi_heads(self.model), "score_thresh")

    def run(self, inputs: Tensor) -> Output:
        from torchvision.ops import clip_boxes_to_image

        heads = find_roi_heads(self.model)
        raw: list[Tensor] = []
        # The model rescales the kept boxes afterwards, in the same dicts.
        with (
            heads.register_forward_hook(lambda _, __, result: raw.extend(found["boxes"] for found in result[0])),
            recording({"heads": heads, "classifier": heads.box_predictor}) as calls,
        ):
            detections = self.model([inputs[image] for image in range(len(inputs))])
        (_, proposals, sizes, *_), _ = calls["heads"]
        (features,), (logits, offsets) = calls["classifier"]
        decoded, probabilities = heads.box_coder.decode(offsets, proposals), logits.softmax(1)
        rows, start = [], 0
        for found, boxes, own, size in zip(detections, raw, proposals, sizes, strict=True):
            span = slice(start, start + own.shape[0])
            candidates = clip_boxes_to_image(decoded[span], size).index_select(1, found["labels"])
            gaps = (candidates - boxes).abs().sum(2)
            gaps = gaps + (probabilities[span].index_select(1, found["labels"]) - found["scores"]).abs()
            # The extra row lets an image with no proposals through.
            rows.append(torch.cat([gaps, found["scores"][None] + torch.inf]).argmin(0) + start)
            start = span.stop
        index = torch.cat(rows)
        kept = logits.index_select(0, index)
        return Output(Evidence(features.flatten(1).index_select(0, index), kept[:, 1:]), kept, detections)


class DetrAdapter(Adapter):
    """Keeps the queries whose best class is likelier than `threshold`, as Hugging Face's own processing does."""

    threshold = 0.5

    def keeping_every_box(self) -> Any:
        return _zeroed(self, "threshold")

    def run(self, inputs: Tensor) -> Output:
        from torchvision.ops import box_convert

        with recording({"classifier": submodule(self.model, "class_labels_classifier")}) as calls:
            result = self.model(inputs)
        features = calls["classifier"][0][0]
        features = features[-1] if features.ndim == 4 else features  # auxiliary losses classify every decoder layer
        scores, labels = result.logits.float().softmax(-1)[..., :-1].max(-1)
        keep = scores > self.threshold
        x0, y0, x1, y1 = box_convert(result.pred_boxes.float(), "cxcywh", "xyxy").unbind(-1)
        height, width = inputs.shape[2:]
        boxes = torch.stack([x0 * width, y0 * height, x1 * width, y1 * height], -1)
        detections = [
            {
                "boxes": boxes[image][keep[image]],
                "labels": labels[image][keep[image]],
                "scores": scores[image][keep[image]],
            }
            for image in range(len(inputs))
        ]
        logits = result.logits[keep]
        return Output(Evidence(features[keep], logits[:, :-1]), logits, detections)
