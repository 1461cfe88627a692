"""Sets with a mask for each photo: where each keeps its files, and which encoding that implies."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from oddlens.data.encodings import EXAMPLE, NAMED, parse_encoding
from oddlens.data.examples import Entry, Split, relative_name, several_parts
from oddlens.data.images import list_images, read_mask
from oddlens.errors import InputError
from oddlens.files import read_text

ENCODING_FILE = "encoding.txt"
PHOTO_FOLDERS = ("images", "leftImg8bit")
MASK_FOLDERS = ("labels_masks", "leftLabel", "labels", "masks", "annotations")
_MASK_TYPES = {".png", ".tif", ".tiff", ".bmp"}
_PHOTO_ENDING = re.compile(r"_leftImg8bit$")
_MASK_ENDING = re.compile(r"(_gt(Fine|Coarse)_labelIds|_labels_semantic|_leftLabel|_labels?|_mask)$")
_OTHER_RENDERING = re.compile(r"(_gt(Fine|Coarse)_(color|instanceIds|labelTrainIds)|_labels_semantic_color)$")
_CAMVID_FRAME = re.compile(r"(0001TP|0006R0|0016E5|Seq05VD)_")
_FISHYSCAPES_MASK = re.compile(r"\d{4}_(.+)_labels")


@dataclass(frozen=True)
class Layout:
    """Each photo under `folder` with its mask, and the name of the encoding if the layout tells it."""

    folder: Path
    masks: dict[Path, Path | None]
    encoding: str | None
    # SegmentMeIfYouCan and Lost and Found label only some of their photos.
    partly_labelled: bool = False


def open_masks(path: Path, encoding: str | None) -> Split | None:
    layout = next(filter(None, (find(path) for find in _LAYOUTS)), None)
    if layout is None:
        return None
    pairs = [(photo, mask) for photo, mask in layout.masks.items() if mask]
    bare = [photo for photo, mask in layout.masks.items() if not mask]
    if bare and not (layout.partly_labelled and pairs):
        raise InputError(f"{bare[0]} has no mask ({len(bare)} photos lack one): add it, or move the photo away.")
    meaning = parse_encoding(encoding or _stated_encoding(path) or layout.encoding or _ask_for_encoding(path, pairs))
    entries = [Entry(relative_name(p, layout.folder), p, partial(meaning.read, mask, p)) for p, mask in pairs]
    notes = [f"{len(bare)} photos with no mask are left out, such as {bare[0].name}."] if bare else []
    return Split(path.name, entries, "pixels", meaning.class_names, meaning.unknown, tuple(notes))


def masks_among(files: Sequence[Path], folder: Path) -> set[Path]:
    """The files in a tree of no known layout that are named as the mask of one of its photos."""

    def may_be_mask(file: Path) -> bool:
        parents = file.relative_to(folder).parts[:-1]
        placed = any(name in (*MASK_FOLDERS, "gtFine", "gtCoarse") or name.endswith(".labels") for name in parents)
        return file.suffix.lower() in _MASK_TYPES and (placed or _stem(file) != _PHOTO_ENDING.sub("", file.stem))

    suspects = set(filter(may_be_mask, files))
    photos = {_stem(file) for file in files if file not in suspects}
    return {file for file in suspects if {_stem(file), file.parent.name.removesuffix(".labels")} & photos}


def labelled_parts(folder: Path) -> list[str]:
    """The names of the labelled sets inside `folder`, such as train and val."""
    if (folder / "leftImg8bit").is_dir() and (folder / "gtFine").is_dir():
        return _subfolders(folder / "gtFine")
    return [name for name in _subfolders(folder) if any(_twin_folders(folder / name))]


def _subfolders(folder: Path) -> list[str]:
    return sorted(child.name for child in folder.iterdir() if child.is_dir() and not child.name.startswith("."))


def _stem(file: Path) -> str:
    return _OTHER_RENDERING.sub("", _MASK_ENDING.sub("", _PHOTO_ENDING.sub("", file.stem)))


def _paired(photos: Path, masks: Path) -> dict[Path, Path | None]:
    def key(file: Path, folder: Path) -> Path:
        return file.parent.relative_to(folder) / _stem(file)

    found: dict[Path, Path] = {}
    for mask in list_images(masks):
        if not _OTHER_RENDERING.search(mask.stem) and found.setdefault(key(mask, masks), mask) != mask:
            raise InputError(f"{mask} and {found[key(mask, masks)].name} are masks of one photo: keep one.")
    files = list_images(photos)
    if orphans := found.keys() - {key(photo, photos) for photo in files}:
        raise InputError(f"{found[min(orphans)]} has no photo in {photos}: add the photo, or move the mask away.")
    return {photo: found.get(key(photo, photos)) for photo in files}


def _twin_folders(path: Path) -> Iterator[tuple[Path, Path]]:
    """`images/` beside `labels/` in `path`; or, for `path` = SET/PART, `SET/images/PART` beside `SET/labels/PART`."""
    for root, part in ((path, ""), (path.parent, path.name)):
        for photos in (root / name / part for name in PHOTO_FOLDERS):
            for masks in (root / name / part for name in MASK_FOLDERS):
                if (
                    photos.is_dir()
                    and masks.is_dir()
                    and any(f.suffix.lower() in _MASK_TYPES for f in masks.rglob("*"))
                ):
                    yield photos, masks


def _side_by_side(path: Path) -> Layout | None:
    for photos, masks in _twin_folders(path):
        if len(parts := {"train", "training", "val", "validation", "test"} & set(_subfolders(photos))) > 1:
            raise several_parts(path, parts)
        pairs = _paired(photos, masks)
        if masks.name == "labels_masks":
            return Layout(photos, pairs, _anomaly_encoding(pairs), partly_labelled=True)
        encoding = None
        if masks.name == "leftLabel":
            encoding = "muad"
        elif all(_CAMVID_FRAME.match(photo.name) for photo in pairs):
            encoding = "camvid"
        elif "annotations" in masks.parts[-2:] and all(re.fullmatch(r"t\d[\d-]*", p.parent.name) for p in pairs):
            encoding = "streethazards"
        return Layout(photos, pairs, encoding)
    return None


def _cityscapes(path: Path) -> Layout | None:
    root = path.parent.parent if path.parent.name in ("leftImg8bit", "gtFine") else path.parent
    photos, masks = root / "leftImg8bit" / path.name, root / "gtFine" / path.name
    return Layout(photos, _paired(photos, masks), "cityscapes") if photos.is_dir() and masks.is_dir() else None


def _road_anomaly(path: Path) -> Layout | None:
    frames = path / "frames" if (path / "frames").is_dir() else path
    if not any(frames.glob("*.labels/labels_semantic.png")):
        return None
    masks = {p: p.with_suffix(".labels") / "labels_semantic.png" for p in list_images(frames) if p.parent == frames}
    return Layout(frames, {photo: mask if mask.is_file() else None for photo, mask in masks.items()}, "road-anomaly")


def _fishyscapes(path: Path) -> Layout | None:
    root = next((folder for folder in (path, path.parent) if (folder / "leftImg8bit").is_dir()), None)
    if root is None:
        return None
    files = sorted([*path.glob("*_labels.png"), *path.glob("*/*_labels.png")])
    masks = {match[1]: file for file in files if (match := _FISHYSCAPES_MASK.fullmatch(file.stem))}
    if not masks:
        return None
    photos = {_stem(photo): photo for photo in list_images(root / "leftImg8bit")}
    if lacking := masks.keys() - photos.keys():
        raise InputError(
            f"{masks[min(lacking)]} has no photo: put Lost and Found's train and test in {root}/leftImg8bit."
        )
    return Layout(root / "leftImg8bit", {p: masks.get(stem) for stem, p in photos.items()}, "smiyc", True)


_LAYOUTS: tuple[Callable[[Path], Layout | None], ...] = (_side_by_side, _cityscapes, _road_anomaly, _fishyscapes)


def _values(photo: Path, mask: Path) -> list[int]:
    return np.unique(read_mask(mask, photo)).tolist()


def _anomaly_encoding(pairs: dict[Path, Path | None]) -> str | None:
    """RoadAnomaly marks anomalies with 2, SegmentMeIfYouCan with 1. With 0 and 255 alone, 255 may be either."""
    seen: set[int] = set()
    for photo, mask in pairs.items():
        try:
            seen.update(_values(photo, mask) if mask else ())
        except InputError:  # Colour masks need a stated encoding; a broken one fails again when it is read.
            return None
        if seen & {1, 2}:
            return None if seen >= {1, 2} else "smiyc" if 1 in seen else "road-anomaly"
    return "smiyc" if seen == {0} else None


def _stated_encoding(path: Path) -> str | None:
    files = (folder / ENCODING_FILE for folder in (path, path.parent))
    return next((read_text(file) for file in files if file.is_file()), None)


def _ask_for_encoding(path: Path, pairs: list[tuple[Path, Path]]) -> str:
    values = _values(*pairs[0])
    raise InputError(
        f"Cannot tell what the masks in {path} mean ({pairs[0][1].name} holds {', '.join(map(str, values[:30]))}): "
        f"state it with --encoding or in {path / ENCODING_FILE}, as in {EXAMPLE} or one of {', '.join(NAMED)}. "
        "To use no labels, give the folder of photos alone."
    )
