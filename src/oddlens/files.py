"""Writing that never leaves half a result, and the pickle-free container of monitors and checkpoints."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from oddlens.errors import InputError, first_line

FORMAT = 1
MAX_HEADER_BYTES = 16 << 20
# Marks a folder of results, so that its overlays and figures are never read back as input.
OUTPUT_MARK = ".oddlens-output"


def refuse_existing(path: Path, overwrite: bool) -> None:
    """Stop before any work is done if `path` is a file, or a folder with something in it."""
    if not overwrite and (path.is_file() or (path.is_dir() and any(path.glob("[!.]*")))):
        raise InputError(f"{path} already exists: choose another place, or pass --overwrite.")


def make_output_folder(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)
    if not any(path.iterdir()):
        (path / OUTPUT_MARK).touch()


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Hidden, so that no reader lists what a killed process leaves behind.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        yield Path(folder)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` only if the block finishes."""
    with _scratch_beside(path) as folder:
        scratch = folder / path.name
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose entries move into `path` only if the block finishes. Other entries stay."""
    with _scratch_beside(path.resolve()) as folder:
        yield folder
        make_output_folder(path)
        for entry in folder.iterdir():
            if (path / entry.name).is_dir():
                shutil.rmtree(path / entry.name)
            shutil.move(entry, path / entry.name)


def read_text(path: Path) -> str:
    """A recipe, list or annotation file, with or without a byte-order mark or Windows line ends."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}): check the path.") from error


def write_tensors(path: Path, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """A safetensors file whose metadata entry `oddlens` holds its kind, its format version and `header`."""
    metadata = {"oddlens": json.dumps({"kind": kind, "format": FORMAT, **header})}
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with atomic_file(path) as scratch:
        scratch.write_bytes(save(copies, metadata))


def require_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this oddlens reads up to {FORMAT}: upgrade oddlens.")


def read_header(path: Path, kind: str) -> dict[str, Any]:
    """The `header` given to `write_tensors`, or a refusal of a truncated, foreign or newer file."""
    if not path.is_file():
        raise InputError(f"No {kind} file at {path}: check the path.")
    foreign = f"{path} is not an oddlens {kind}, or is cut short"
    with path.open("rb") as file:
        if int.from_bytes(file.read(8), "little") > MAX_HEADER_BYTES:
            raise InputError(f"{foreign} (no header within {MAX_HEADER_BYTES >> 20} MiB): use a file saved by oddlens.")
    try:
        with safe_open(path, "pt") as tensors:
            header = json.loads((tensors.metadata() or {})["oddlens"])
        found, version = header.pop("kind"), int(header.pop("format"))
    except KeyError as error:
        raise InputError(f"{path} holds tensors, but is not an oddlens {kind}: use a file saved by oddlens.") from error
    except (SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{foreign} ({first_line(error)}): copy or save it again.") from error
    require_format(path, version)
    if found != kind:
        raise InputError(f"{path} is an oddlens {found}, not a {kind}: give a {kind} file.")
    return header


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    header = read_header(path, kind)
    with safe_open(path, "pt") as file:
        return header, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
