"""Models by name: a checkpoint, a timm, torchvision or Hugging Face name, or `package.module:function`."""

import importlib
import re
import runpy
import sys
from pathlib import Path
from typing import Any

from torch import nn

from oddlens.errors import ModelError, first_line, import_extra
from oddlens.models.checkpoint import Checkpoint, load_checkpoint
from oddlens.preprocess import Preprocess

_PUBLISHED = re.compile(r"(timm|torchvision):[\w.\-]+|hf:[\w.\-]+/[\w.\-]+")
_HF_TASKS = ("ForSemanticSegmentation", "ForUniversalSegmentation", "ForObjectDetection", "ForImageClassification")


def published_name(spec: str) -> str | None:
    """`spec` as `timm:...`, `torchvision:...` or `hf:...`, if it names a published model. Only these are saved."""
    if _PUBLISHED.fullmatch(spec):
        return spec
    if (
        Path(spec).exists()
        or not re.fullmatch(r"[\w.\-]+(/[\w.\-]+)?", spec)
        or spec.endswith((".safetensors", ".pt", ".pth"))
    ):
        return None
    if "/" in spec:
        return f"timm:{spec[5:]}" if spec.startswith("timm/") else f"hf:{spec}"
    import timm

    return f"timm:{spec}" if timm.is_model(spec) else f"torchvision:{spec}"


def load_model(spec: str) -> Checkpoint:
    """On the CPU. What the result's `preprocess` leaves unset, a Monitor fills in."""
    if name := published_name(spec):
        return load_published(name)
    path = Path(spec)
    if path.is_dir():
        return (
            _fetch(spec, "hf", spec) if (path / "config.json").exists() else load_checkpoint(path / "model.safetensors")
        )
    if path.suffix in (".pt", ".pth", ".ckpt", ".pkl"):
        raise ModelError(
            f"{spec} is a pickle, which oddlens never opens: load it in a function, and give file.py:function."
        )
    if not path.is_file() and re.fullmatch(r".+:\w+", spec):
        return _call(spec)
    return load_checkpoint(path)


def load_published(name: str) -> Checkpoint:
    """Runs none of a model's own code, and so is safe for a name that came from a file."""
    if not _PUBLISHED.fullmatch(name):
        raise ModelError(f"{name!r} is not a timm, torchvision or Hugging Face name: give the model yourself.")
    return _fetch(name, *name.split(":"))


def _fetch(spec: str, library: str, name: str) -> Checkpoint:
    try:
        return {"timm": _timm, "torchvision": _torchvision, "hf": _hugging_face}[library](name)
    except (OSError, RuntimeError, ValueError) as error:
        raise ModelError(
            f"Cannot load the model {spec} ({first_line(error)[:120]}): check the name, and be online at first use."
        ) from error


def _timm(name: str) -> Checkpoint:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset

    model = timm.create_model(name, pretrained=True).eval()
    subset = infer_imagenet_subset(model)
    names = ImageNetInfo(subset).label_descriptions() if subset else []
    return Checkpoint(model, Preprocess(), tuple(each.split(",")[0] for each in names))


def _torchvision(name: str) -> Checkpoint:
    from torchvision.models import get_model, get_model_weights

    weights = get_model_weights(name)["DEFAULT"]
    transform = weights.transforms()
    settings: dict[str, Any] = {key: getattr(transform, key) for key in ("mean", "std") if hasattr(transform, key)}
    if crop := getattr(transform, "crop_size", None):
        settings["size"] = (crop[0], crop[-1])
    model = get_model(name, weights=weights).eval()
    return Checkpoint(model, Preprocess(**settings), tuple(weights.meta.get("categories", ())))


def _hugging_face(name: str) -> Checkpoint:
    transformers = import_extra("transformers", "hf")
    architecture = (transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).architectures or [""])[0]
    if not architecture.endswith(_HF_TASKS) or not hasattr(transformers, architecture):
        raise ValueError(f"{architecture or 'it'} is no segmenter, classifier or detector")
    model, report = getattr(transformers, architecture).from_pretrained(
        name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"it has no weights for {min(report['missing_keys'])}")
    return Checkpoint(model.eval(), Preprocess())


def _call(spec: str) -> Checkpoint:
    module, _, function = spec.rpartition(":")
    is_file = module.endswith(".py")
    sys.path.insert(0, str(Path(module).resolve().parent if is_file else Path.cwd()))
    try:
        made = (runpy.run_path(module) if is_file else vars(importlib.import_module(module)))[function]()
    except Exception as error:
        raise ModelError(
            f"Cannot call {spec} ({type(error).__name__}: {first_line(error)}): "
            "give package.module:function or file.py:function, which takes no arguments and returns the model."
        ) from error
    if not isinstance(made, nn.Module | Checkpoint):
        raise ModelError(f"{spec} returned a {type(made).__name__}: return a torch.nn.Module.")
    return made if isinstance(made, Checkpoint) else Checkpoint(made, Preprocess())
