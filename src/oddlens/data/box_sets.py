"""Sets with boxes: COCO JSON and Pascal VOC XML."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from pydantic import BaseModel, FiniteFloat, ValidationError

from oddlens.data.examples import Boxes, Entry, Split, several_parts
from oddlens.data.image_sets import listed_lines
from oddlens.data.images import list_images
from oddlens.errors import InputError, first_line
from oddlens.files import read_text

VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
# Corners, class name, and whether the object is ignored.
_Object = tuple[Sequence[float], str, bool]


class _Image(BaseModel):
    id: int | str
    file_name: str


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


class _Category(BaseModel):
    id: int
    name: str


class _Coco(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []


def open_boxes(path: Path, any_json: bool) -> Split | None:
    """A COCO file or its folder; a VOC folder, or VOC/PART for the photos in `ImageSets/Main/PART.txt`."""
    if path.suffix.lower() == ".json" and path.is_file():
        return _coco(path)
    if (listing := path.parent / "ImageSets" / "Main" / f"{path.name}.txt").is_file():
        return _voc(path.parent, [line.split()[0] for _, line in listed_lines(listing)])
    if (path / "Annotations").is_dir() and (path / "JPEGImages").is_dir():
        return _voc(path, None)
    # Unless boxes were asked for, a JSON file among photos may well be something else.
    files = sorted(path.glob("[!.]*.json" if any_json else "instances*.json"))
    if len(files) > 1 and any_json:
        raise several_parts(path, [file.name for file in files])
    return _coco(files[0]) if len(files) == 1 else None


def _split(name: str, folder: Path, objects: dict[str, list[_Object]], classes: Sequence[str]) -> Split:
    numbers = {class_name: number for number, class_name in enumerate(classes)}
    entries = []
    for photo, found in objects.items():
        if not (folder / photo).is_file():
            raise InputError(f"{photo} is annotated, but is not in {folder}: add it, or correct the annotations.")
        corners = np.array([box for box, _, _ in found], np.float32).reshape(-1, 4)
        if not (corners[:, 2:] >= corners[:, :2]).all():
            raise InputError(f"A box of {photo} has a negative width or height: correct the annotations.")
        labels = np.array([numbers[class_name] for _, class_name, _ in found], np.int64)
        entries.append(Entry(photo, folder / photo, Boxes(corners, labels, np.array([o[2] for o in found], bool))))
    if not entries:
        raise InputError(f"{name} lists no images: check the annotations.")
    return Split(name, entries, "boxes", tuple(classes))


def _coco(path: Path) -> Split:
    try:
        coco = _Coco.model_validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(f"{path} is not a COCO annotation file ({first_line(error)}): correct it.") from error
    classes = {category.id: category.name for category in sorted(coco.categories, key=lambda category: category.id)}
    photos = {image.id: image.file_name.replace("\\", "/") for image in coco.images}
    if len(set(photos.values())) < len(coco.images):
        raise InputError(f"{path} lists an image id or a file name twice: list each image once.")
    objects: dict[str, list[_Object]] = {photo: [] for photo in photos.values()}
    for number, note in enumerate(coco.annotations):
        if note.image_id not in photos or note.category_id not in classes:
            raise InputError(f"Annotation {number} of {path} names an image or category that it does not list: add it.")
        x, y, width, height = note.bbox
        objects[photos[note.image_id]].append(((x, y, x + width, y + height), classes[note.category_id], note.iscrowd))
    part = path.stem.rpartition("_")[2]
    folders = (path.parent / "images", path.parent, path.parent / part, path.parent.parent / part)
    folder = next((folder for folder in folders if (folder / next(iter(objects), "")).is_file()), folders[0])
    return _split(path.stem, folder, objects, list(dict.fromkeys(classes.values())))


def _voc(root: Path, stems: Sequence[str] | None) -> Split:
    folder = root / "JPEGImages"
    photos = {photo.stem: photo.name for photo in list_images(folder)}
    objects: dict[str, list[_Object]] = defaultdict(list)
    for stem in photos if stems is None else stems:
        objects[photos.get(stem, f"{stem}.jpg")] = _voc_objects(root / "Annotations" / f"{stem}.xml")
    names = {name for found in objects.values() for _, name, _ in found}
    return _split(root.name, folder, objects, VOC_CLASSES if names <= set(VOC_CLASSES) else sorted(names))


def _voc_objects(path: Path) -> list[_Object]:
    found: list[_Object] = []
    try:
        for item in ElementTree.parse(path).iterfind("object"):
            x1, y1, x2, y2 = (float(item.findtext(f"bndbox/{side}", "")) for side in ("xmin", "ymin", "xmax", "ymax"))
            # VOC counts pixels from 1, and includes both ends.
            corners = (x1 - 1, y1 - 1, x2, y2)
            found.append((corners, item.findtext("name", "").strip(), item.findtext("difficult", "").strip() == "1"))
    except (ElementTree.ParseError, OSError, ValueError) as error:
        raise InputError(f"Cannot read the VOC annotation {path} ({first_line(error)}): correct it.") from error
    return found
