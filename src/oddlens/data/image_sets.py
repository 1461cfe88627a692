"""Sets with one label for each picture: class folders, OpenOOD lists, and the layouts that torchvision downloads."""

import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oddlens.data.encodings import MAX_CLASSES
from oddlens.data.examples import Entry, Split, relative_name, several_parts
from oddlens.errors import InputError, first_line
from oddlens.evidence import UNKNOWN
from oddlens.files import read_text

_LIST_ROOTS = (".", "images_classic", "images_largescale")
_PLACES = {"val": ("places365_val.txt", "val_*"), "train": ("places365_train_standard.txt", "data_*")}


def open_labelled_images(path: Path) -> Split | None:
    """A list or SVHN file, or SET/PART for CIFAR, DTD and Places365."""
    if path.suffix.lower() == ".txt" and path.is_file():
        return _openood(path)
    if path.suffix.lower() == ".mat" and path.is_file():
        return _svhn(path)
    root, part = path.parent, path.name
    if (root / "batches.meta").is_file() and part in ("train", "test"):
        files = [f"data_batch_{number}" for number in range(1, 6)] if part == "train" else ["test_batch"]
        return _cifar(path, files, "batches.meta", "label")
    if (root / "meta").is_file() and path.is_file() and part in ("train", "test"):
        return _cifar(path, [part], "meta", "fine_label")
    if (root / "labels" / f"{part}1.txt").is_file() and (root / "images").is_dir():
        photos = [_listed_file(root / "images", line) for _, line in listed_lines(root / "labels" / f"{part}1.txt")]
        return class_folders(root / "images", photos)
    if (root / "categories_places365.txt").is_file() and part in _PLACES:
        return _places(root, part)
    if (path / "batches.meta").is_file() or ((path / "meta").is_file() and (path / "test").is_file()):
        raise several_parts(path, ["train", "test"])
    return None


def class_folders(folder: Path, photos: Sequence[Path]) -> Split:
    """Each subfolder is a class, numbered in alphabetical order as torchvision does."""
    names = [relative_name(photo, folder) for photo in photos]
    if loose := [name for name in names if "/" not in name]:
        raise InputError(f"{folder / loose[0]} lies outside the class folders: move it into one.")
    classes = {name: number for number, name in enumerate(sorted({name.partition("/")[0] for name in names}))}
    if len(classes) > 1 and classes.keys() <= {"train", "val", "test"}:
        raise several_parts(folder, classes)
    entries = [Entry(name, photo, classes[name.partition("/")[0]]) for name, photo in zip(names, photos, strict=True)]
    return Split(folder.name, entries, "images", tuple(classes))


def listed_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of a list that hold anything, with their numbers, and with Windows paths made portable."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip():
            yield number, line.strip().replace("\\", "/")


def _listed_file(folder: Path, name: str) -> Path:
    if not (file := folder / name).is_file():
        raise InputError(f"{name} is listed, but is not in {folder}: add the file, or correct the list.")
    return file


def _path_and_label(path: Path) -> list[tuple[str, int]]:
    rows = []
    for number, line in listed_lines(path):
        *name, label = line.rsplit(maxsplit=1)
        if not name or not (label == "-1" or (label.isdecimal() and len(label) < 9 and int(label) < 10 * MAX_CLASSES)):
            raise InputError(f"{path}, line {number}: write a path, a space and a class number, or -1 for unknown.")
        rows.append((name[0].strip('"'), UNKNOWN if label == "-1" else int(label)))
    if not rows:
        raise InputError(f"{path} lists no images: write a path and a label on each line.")
    return rows


def _openood(path: Path) -> Split:
    rows = _path_and_label(path)
    roots = (parent / name for parent in path.parents[:3] for name in _LIST_ROOTS)
    root = next((root for root in roots if (root / rows[0][0]).is_file()), path.parent)
    entries = [Entry(name, _listed_file(root, name), label) for name, label in rows]
    classes = tuple(map(str, range(max(label for _, label in rows) + 1)))
    return Split(path.stem, entries, "images", classes, "label -1")


def _places(root: Path, part: str) -> Split:
    listing, pattern = _PLACES[part]
    folder = min(filter(Path.is_dir, root.glob(pattern)), default=root / pattern)
    classes = tuple(name.split("/", 2)[-1] for name, _ in _path_and_label(root / "categories_places365.txt"))
    rows = [(name.lstrip("/"), label) for name, label in _path_and_label(root / listing)]
    return Split(part, [Entry(name, _listed_file(folder, name), label) for name, label in rows], "images", classes)


def _in_memory(name: str, images: np.ndarray, labels: Sequence[int], classes: Sequence[str]) -> Split:
    if images.dtype != np.uint8 or not set(labels) <= set(range(len(classes))):
        raise ValueError("its pictures or labels are out of range")
    pairs = zip(np.ascontiguousarray(images), labels, strict=True)
    return Split(name, [Entry(f"{n:05}", *pair) for n, pair in enumerate(pairs)], "images", tuple(classes))


def _svhn(path: Path) -> Split:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        arrays = loadmat(path, variable_names=["X", "y"])
        # SVHN calls the digit zero 10.
        return _in_memory(
            path.stem, arrays["X"].transpose(3, 0, 1, 2), (arrays["y"].ravel() % 10).tolist(), "0123456789"
        )
    except (MatReadError, OSError, ValueError, KeyError, IndexError, NotImplementedError) as error:
        raise InputError(f"{path} is not an SVHN file ({first_line(error)}): download it again.") from error


class _Inert:
    """Stands in for a NumPy array or type, and only keeps what it is handed."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _PlainData(pickle.Unpickler):
    """CIFAR comes as pickles. This reads their lists and bytes, and can import or call nothing that they name."""

    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _cifar(path: Path, files: Sequence[str], meta: str, key: str) -> Split:
    def read(name: str) -> dict[str, Any]:
        with (path.parent / name).open("rb") as file:
            return _PlainData(file, encoding="latin1").load()

    try:
        batches = [read(name) for name in files]
        raw = [batch["data"].state[-1] for batch in batches]
        pixels = np.frombuffer(b"".join(r.encode("latin1") if isinstance(r, str) else r for r in raw), np.uint8)
        labels = [label for batch in batches for label in batch[f"{key}s"]]
        images = pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return _in_memory(path.name, images, labels, read(meta)[f"{key}_names"])
    except (pickle.UnpicklingError, OSError, EOFError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path.parent} is not a CIFAR folder ({first_line(error)}): download it again.") from error
