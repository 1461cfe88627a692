"""`open_split`: any supported data set, recognised from its folder or file."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from oddlens.data.box_sets import open_boxes
from oddlens.data.examples import Boxes, Entry, Example, Split, Task, relative_name, several_parts
from oddlens.data.image_sets import class_folders, open_labelled_images
from oddlens.data.images import list_images
from oddlens.data.mask_sets import labelled_parts, masks_among, open_masks
from oddlens.errors import InputError
from oddlens.progress import say

__all__ = ["Boxes", "Entry", "Example", "Split", "open_split"]
_PARTS = {"train", "training", "trainval", "val", "validation", "test", "ood", "images", "frames", "instances"}


def open_split(
    path: str | Path, *, encoding: str | None = None, hold_out: Iterable[str | int] = (), task: Task | None = None
) -> Split:
    """The pictures at `path`, with whatever labels its layout gives. Nothing is decoded until it is indexed.

    `encoding` says what a mask's values mean, where the layout does not. `hold_out` makes classes UNKNOWN.
    Subfolders count as classes only with `task="images"`.
    """
    path = Path(os.path.abspath(path))  # noqa: PTH100  Links are not followed: the layout is read from the given names.
    split = open_masks(path, encoding) or open_labelled_images(path) or open_boxes(path, any_json=task == "boxes")
    split = split or _plain_folder(path, task)
    if encoding and split.task is None:
        raise InputError(f"An encoding was given, but {path} has no masks: put them in labels/, beside images/.")
    for note in split.notes:
        say(f"{path}: {note}")
    stem = path.name if path.is_dir() else path.stem
    name = f"{path.parent.name}/{stem}" if stem in _PARTS else stem
    return replace(split, name=name).holding_out(hold_out)


def _plain_folder(folder: Path, task: Task | None) -> Split:
    if not folder.exists():
        raise InputError(f"No data at {folder}: check the path.")
    if not folder.is_dir():
        raise InputError(f"{folder} is not a data set: give a folder, a COCO .json, an OpenOOD .txt or an SVHN .mat.")
    if parts := labelled_parts(folder):
        raise several_parts(folder, parts)
    files = list_images(folder)
    masks = masks_among(files, folder)
    photos = [file for file in files if file not in masks]
    if task == "images" and any(photo.parent != folder for photo in photos):
        return class_folders(folder, photos)
    notes = [f"{len(masks)} files named as masks are not taken for photos, such as {min(masks).name}."] if masks else []
    return Split(folder.name, [Entry(relative_name(photo, folder), photo) for photo in photos], notes=tuple(notes))
