"""The preprocessing and class names that a model's makers published with it."""

from typing import Any

from torch import nn

from oddlens.adapters.base import Wiring
from oddlens.adapters.boxes import find_roi_heads
from oddlens.errors import import_extra
from oddlens.preprocess import Preprocess

_CLASSIFIER_SPAN = 448
_DETR_SPAN = 800 + 1066


def published_settings(model: nn.Module) -> dict[str, Any]:
    """Fields of `Preprocess`, from timm's, torchvision's or Hugging Face's own records."""
    if find_roi_heads(model) is not None:
        return {"mean": (0, 0, 0), "std": (1, 1, 1)}  # it normalises and resizes by itself
    if isinstance(config := getattr(model, "pretrained_cfg", None), dict):
        patches = getattr(model, "patch_embed", None)
        size = getattr(patches, "img_size", None) or config.get("input_size", (3, 224, 224))[1:]
        return {key: config[key] for key in ("mean", "std") if key in config} | {"size": size}
    settings: dict[str, Any] = {}
    if source := getattr(model, "name_or_path", None):
        settings |= _processor_settings(source)
    classifier = type(model).__name__.endswith("ForImageClassification")
    side = getattr(model.config if classifier else model, "image_size", None)
    return settings | ({"size": (side, side)} if isinstance(side, int) else {})


def _processor_settings(source: str) -> dict[str, Any]:
    try:
        settings, _ = import_extra("transformers", "hf").ImageProcessingMixin.get_image_processor_dict(source)
    except OSError:
        return {}  # fine-tuned models are often saved without their processor
    if settings.get("do_normalize") is False:
        return {"mean": (0, 0, 0), "std": (1, 1, 1)}
    return {key: settings[f"image_{key}"] for key in ("mean", "std") if isinstance(settings.get(f"image_{key}"), list)}


def complete(preprocess: Preprocess, wiring: Wiring) -> Preprocess:
    """`preprocess`, with what it leaves open set to suit the model."""
    settings: dict[str, Any] = {"size": wiring.size, "multiple": max(wiring.multiple, wiring.stride)}
    if wiring.task == "images":
        settings["span"] = _CLASSIFIER_SPAN
    if wiring.family == "detr":
        settings |= {"span": _DETR_SPAN, "enlarge": True}
    settings |= preprocess.model_dump(exclude_unset=True, exclude_none=True)
    if settings["multiple"] % wiring.multiple:
        settings["multiple"] = wiring.multiple
    return Preprocess(**settings)


def names_by_label(model: nn.Module, names: tuple[str, ...]) -> tuple[str, ...]:
    """Faster R-CNN's labels count from 1, and lists of its classes often leave out the background."""
    heads = find_roi_heads(model)
    labels = getattr(getattr(heads.box_predictor, "cls_score", None), "out_features", 0) if heads else 0
    return ("background", *names) if names and len(names) == labels - 1 else names


def published_classes(model: nn.Module) -> tuple[str, ...]:
    names = getattr(getattr(model, "config", None), "id2label", None) or {}
    return tuple(str(names.get(label, label)) for label in range(max(names, default=-1) + 1))
