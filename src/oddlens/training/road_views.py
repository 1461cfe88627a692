"""The normal photos of a road recipe, and what the frozen backbone makes of them."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oddlens.adapters import placement
from oddlens.data.splits import Boxes, Example, Split
from oddlens.distributed import gather, shard
from oddlens.errors import InputError
from oddlens.evidence import VOID
from oddlens.files import read_tensors, write_tensors
from oddlens.models.backbone import Backbone
from oddlens.objects import road_classes
from oddlens.preprocess import Preprocess
from oddlens.progress import track
from oddlens.training.road_scenes import Photo, cv2

# Labels beyond a street's classes. A box of the n-th kind of road user is BOXED + n.
BACKDROP, BOXED = 1000, 1001
_FOLDS = 4


@dataclass(frozen=True)
class Source:
    """Photos of one `group` resemble each other, as the frames of one drive do."""

    photo: Photo
    group: str


@dataclass(frozen=True)
class View:
    """One picture at the model's input size, with its `features [D,h,w]` and `salience` in float16."""

    group: str
    image: Tensor
    labels: Tensor
    features: Tensor
    salience: Tensor

    def share(self, pixels: Tensor) -> Tensor:
        """How much of each cell a bool mask `[...,H,W]` covers."""
        return F.adaptive_avg_pool2d(pixels[None].float(), (self.features.shape[1], self.features.shape[2]))[0]

    def rows(self, cells: Tensor) -> Tensor:
        return self.features.permute(1, 2, 0)[cells]


def street_sources(split: Split) -> list[Source]:
    """A frame's drive is its file name up to the last underscore."""
    if split.task != "pixels" or not split.class_names:
        raise InputError(f"{split.name} has no class masks: give street frames with labels, such as CamVid's.")
    road = road_classes(split.class_names)
    sources = []
    for example in split.without_unknowns():
        labels = np.asarray(example.labels)
        sources.append(Source(Photo(example.image, labels, np.isin(labels, road)), example.name.rpartition("_")[0]))
    if len({source.group for source in sources}) < 2:
        raise InputError(f"{split.name} holds one drive: give two or more, with frames named DRIVE_NUMBER.")
    return sources


def photos_of(split: Split, allowed: Collection[str], wanted: Collection[str]) -> list[Example]:
    """The photos that box something `wanted`, and nothing but what is `allowed`."""
    if split.task != "boxes":
        raise InputError(f"{split.name} has no boxes: give photos with a COCO .json or Pascal VOC annotations.")
    chosen = []
    for place, entry in enumerate(split.entries):
        boxes = entry.read_labels()
        assert isinstance(boxes, Boxes)
        names = {split.class_names[label] if label >= 0 else "" for label in boxes.labels}
        if names <= set(allowed) and names & set(wanted):
            chosen.append(split[place])
    if not chosen:
        raise InputError(f"{split.name} has no photo of only {', '.join(allowed)}: check the recipe's classes.")
    return chosen


def boxed_sources(examples: Sequence[Example], class_names: Sequence[str], kinds: Sequence[str]) -> list[Source]:
    """A box of a class that is not among `kinds` is void. Where boxes overlap, the smaller one counts."""
    sources = []
    for place, example in enumerate(examples):
        assert isinstance(example.labels, Boxes)
        labels = np.full(example.image.shape[:2], BACKDROP, np.int16)
        boxes = zip(example.labels.boxes.clip(0).astype(int).tolist(), example.labels.labels, strict=True)
        for (left, top, right, bottom), label in sorted(boxes, key=lambda box: box[0][0] - box[0][2]):
            name = class_names[label]
            labels[top:bottom, left:right] = BOXED + kinds.index(name) if name in kinds else VOID
        ground = (labels == BACKDROP) & (np.arange(len(labels)) > 0.55 * len(labels))[:, None]
        sources.append(Source(Photo(example.image, labels, ground), f"fold {place % _FOLDS}"))
    return sources


def resized(source: Source, span: int, stride: int) -> Source:
    photo = source.photo
    size = Preprocess(span=span, enlarge=True, multiple=stride).input_size(*photo.labels.shape)[::-1]
    labels = cv2.resize(photo.labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return Source(Photo(cv2.resize(photo.image, size), labels, np.zeros_like(labels, bool)), source.group)


def look(backbone: Backbone, make: Callable[[int], Source], count: int, cache: Path | None, job: str) -> list[View]:
    """`count` pictures from `make`. The processes share them, and with a `cache` folder a later run reads them."""

    def view(source: Source) -> View:
        image, labels = torch.from_numpy(source.photo.image), torch.from_numpy(source.photo.labels)
        key = hashlib.sha256(f"{backbone.config()}{image.shape}".encode() + image.numpy().tobytes()).hexdigest()
        file = cache / f"salient-{key}" if cache and backbone.pretrained else None
        if file and file.is_file():
            return View(source.group, image, labels, **read_tensors(file, "feature cache")[1])
        inputs = Preprocess().normalise(image.to(placement(backbone)[0]).permute(2, 0, 1)[None])
        features, salience = (maps[0].half().cpu().contiguous() for maps in backbone.with_salience(inputs))
        if file:
            write_tensors(file, "feature cache", {}, {"features": features, "salience": salience})
        return View(source.group, image, labels, features, salience)

    own = [(place, view(make(place))) for place, _ in track(list(shard(range(count))), job)]
    return [each for _, each in sorted((pair for part in gather(own) for pair in part), key=lambda pair: pair[0])]
