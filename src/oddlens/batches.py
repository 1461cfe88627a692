"""From whatever holds a user's images to batches of tensors.

A picture is uint8 `[H,W,3]`, which a monitor preprocesses, or float `[C,H,W]`, which goes to the model as it is.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from oddlens import distributed
from oddlens.data.images import IMAGE_SUFFIXES, check_size, list_images, read_image, to_rgb
from oddlens.data.prefetch import prefetch
from oddlens.data.splits import Example, Split, open_split
from oddlens.data.video import VIDEO_SUFFIXES, VideoFrame, is_video, read_video
from oddlens.errors import InputError
from oddlens.progress import track

T = TypeVar("T")
# Small pictures share a batch up to this many pixels. On a CPU, larger batches only spill out of the cache.
CPU_BATCH_PIXELS = 1 << 17
_MOST_PER_BATCH = 64
_IMAGE_KEYS = ("image", "images", "pixel_values", "img")
_LABEL_KEYS = ("labels", "label", "mask", "masks", "target")


@dataclass(frozen=True)
class Batch:
    numbers: list[int]  # each picture's place in the whole source
    pictures: Tensor
    labels: Tensor | None


def picture(image: Any) -> Tensor:
    """One path, PIL image, array or tensor."""
    if isinstance(image, str | os.PathLike):
        image = read_image(Path(image))
    elif isinstance(image, Image.Image):
        image = to_rgb(image)
    elif isinstance(image, VideoFrame):
        image = image.pixels()
    if not isinstance(image, np.ndarray | Tensor):
        raise InputError(f"A {type(image).__name__} is not an image: give a path, a PIL image, an array or a tensor.")
    return _stack_of(image[None, ..., None] if image.ndim == 2 else image[None])[0]


def _stack_of(images: np.ndarray | Tensor) -> Tensor:
    """Checked pictures, from an array that has a batch axis."""
    if isinstance(images, np.ndarray):
        images = torch.from_numpy(np.require(images, requirements=("C", "W")))
    if images.ndim == 4 and images.dtype == torch.uint8:
        if images.shape[3] not in (1, 3, 4) and images.shape[1] in (1, 3, 4):
            images = images.movedim(1, 3)  # as torchvision decodes them
        if images.shape[3] in (1, 3, 4):
            check_size(images.shape[1], images.shape[2], "An image")
            return images[..., :3].expand(-1, -1, -1, 3)
    if images.ndim == 4 and images.is_floating_point() and not images.shape[3] <= 4 < images.shape[1]:
        check_size(images.shape[2], images.shape[3], "An image")
        return images
    raise InputError(
        f"Cannot use {str(images.dtype).removeprefix('torch.')} images of shape {tuple(images.shape[1:])}: "
        "give uint8 [H,W,3] pictures, or float [3,H,W] tensors that are ready for the model."
    )


def stacks(images: Any) -> list[Tensor]:
    """One image or several, as stacks of equal-sized neighbours."""
    if isinstance(images, np.ndarray | Tensor) and images.ndim == 4:
        groups = [_stack_of(images)] if len(images) else []
    else:
        pictures = [picture(image) for image in (images if isinstance(images, list | tuple) else [images])]
        groups = [torch.stack(list(run)) for _, run in groupby(pictures, lambda each: (each.shape, each.dtype))]
    if not groups:
        raise InputError("No images were given: pass at least one.")
    return groups


def runs(items: Iterable[tuple[Tensor, T]], pixels: int) -> Iterator[list[tuple[Tensor, T]]]:
    """Neighbours whose pictures can share a batch of about `pixels` pixels."""
    run: list[tuple[Tensor, T]] = []
    for item in items:
        if run and (item[0].shape, item[0].dtype) != (run[0][0].shape, run[0][0].dtype):
            yield run
            run = []
        run.append(item)
        if (len(run) + 1) * max(item[0].numel() // 3, pixels / _MOST_PER_BATCH) > pixels:
            yield run
            run = []
    if run:
        yield run


def batch_pixels(device: torch.device) -> int:
    return CPU_BATCH_PIXELS if device.type == "cpu" else CPU_BATCH_PIXELS << 5


def open_source(source: Any, encoding: str | None = None, every: int = 1) -> Any:
    """Paths as a Split, or as a stream of frames if they hold video. Anything else stays as it is."""
    if isinstance(source, list | tuple) and any(map(_holds_several, source)):
        return _joined([open_source(part, encoding, every) for part in source])
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(source)
    if path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
        return [path]
    files = [path] if path.is_file() and is_video(path) else []
    if path.is_dir() and any(map(is_video, path.rglob("*"))):
        files = list_images(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    videos = [file for file in files if is_video(file)]
    photos = open_split(path, encoding=encoding)[::every] if len(videos) < len(files) or not videos else ()
    if not videos or getattr(photos, "task", None):
        return photos
    return chain(photos, *(islice(read_video(video), 0, None, every) for video in videos))


def _holds_several(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and Path(item).suffix.lower() not in IMAGE_SUFFIXES


def _joined(sources: list[Any]) -> Any:
    labelled = {(each.task, each.class_names) if getattr(each, "task", None) else None for each in sources}
    if len(labelled) > 1:
        raise InputError("These folders are not labelled alike: give all with the same classes, or all without labels.")
    if all(isinstance(each, Split) for each in sources):
        return replace(sources[0], entries=[entry for each in sources for entry in each.entries])
    return chain(*sources)


def batches(source: Any, pixels: int, description: str) -> Iterator[Batch]:
    """This process's share of a Split, a Dataset, an array, or an iterable of images or of batches."""
    indexed = isinstance(source, Split | Dataset) and not isinstance(source, IterableDataset)
    numbered: Iterable[tuple[int, tuple[Any, Any]]]
    total = None
    if indexed:
        mine = [number for number, _ in distributed.shard(range(len(source)))]
        numbered, total = ((number, _pair(source[number])) for number in mine), len(mine)
    else:
        alone = isinstance(source, np.ndarray | Tensor | Image.Image | Mapping) or not isinstance(source, Iterable)
        alone = alone or (isinstance(source, tuple) and len(source) == 2 and _is_labelled_batch(*source))
        numbered = distributed.shard(pair for item in ([source] if alone else source) for pair in _singles(item))
    read = ((picture(image), (number, _label(labels))) for number, (image, labels) in numbered)
    # A user's own iterable may not be safe to run on another thread.
    for run in runs(track(prefetch(read) if isinstance(source, Split | chain) else read, description, total), pixels):
        numbers, labels = zip(*(details for _, details in run), strict=True)
        alike = all(each is not None and each.shape == labels[0].shape for each in labels)
        if alike or all(each is None for each in labels):
            yield Batch(list(numbers), torch.stack([each for each, _ in run]), torch.stack(labels) if alike else None)
        else:
            yield from (Batch([n], each[None], None if own is None else own[None]) for each, (n, own) in run)


def _is_labelled_batch(images: Any, labels: Any) -> bool:
    arrays = isinstance(images, np.ndarray | Tensor) and isinstance(labels, np.ndarray | Tensor)
    return arrays and images.ndim == 4 and (labels.ndim, labels.dtype) != (4, images.dtype)


def _pair(item: Any) -> tuple[Any, Any]:
    """(images, labels or None)."""
    if isinstance(item, Example):
        return item.image, item.labels
    if isinstance(item, Mapping):
        images, labels = (next((item[k] for k in keys if k in item), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS))
        if images is None:
            raise InputError(f"A batch has the keys {', '.join(map(str, item))}: put its images under 'image'.")
        return images, labels
    if isinstance(item, list | tuple) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _singles(item: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(item, list | tuple) and len(item) > 1 and all(_same_kind(item[0], other) for other in item):
        item = (item,)  # a list of images, not an image and its label
    images, labels = _pair(item)
    if not (isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4):
        yield images, labels
    elif isinstance(labels, Sized) and not isinstance(labels, Mapping) and len(labels) == len(images):
        yield from zip(images, labels, strict=True)  # type: ignore[call-overload]
    elif labels is None or isinstance(labels, Mapping):
        yield from ((image, None) for image in images)
    else:
        raise InputError(f"A batch of {len(images)} images has labels of another length: give one for each image.")


def _same_kind(first: Any, other: Any) -> bool:
    if isinstance(first, np.ndarray | Tensor):
        return getattr(other, "ndim", 0) == first.ndim == 3 and other.dtype == first.dtype and other.shape[0] > 1
    if isinstance(first, Image.Image):
        return isinstance(other, Image.Image) and other.mode == first.mode
    return isinstance(first, str | os.PathLike) and isinstance(other, str | os.PathLike)


def _label(labels: Any) -> Tensor | None:
    """A class number or a mask `[H,W]`. Boxes and names are of no use to a fit."""
    if isinstance(labels, Image.Image):
        labels = np.array(labels, np.int32)
    if not isinstance(labels, int | np.integer | np.ndarray | Tensor):
        return None
    tensor = labels if isinstance(labels, Tensor) else torch.from_numpy(np.array(labels, np.int64))
    tensor = tensor[0] if tensor.ndim in (1, 3) and len(tensor) == 1 else tensor
    if tensor.ndim not in (0, 2):
        raise InputError(f"Cannot use labels of shape {tuple(tensor.shape)}: give a class number or an [H,W] mask.")
    return tensor.long()
