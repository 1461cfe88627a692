"""What every reader returns: a lazy sequence of pictures with their labels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal, overload

import numpy as np
from PIL import Image

from oddlens.data.images import read_image
from oddlens.errors import InputError, unknown_name
from oddlens.evidence import UNKNOWN, VOID

Task = Literal["pixels", "images", "boxes"]


@dataclass(frozen=True)
class Boxes:
    """`boxes [n,4]` as x1, y1, x2, y2 in pixels, `labels [n]`, and `ignored [n]` for crowds and difficult objects."""

    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray


Labels = np.ndarray | int | Boxes | None


@dataclass(frozen=True)
class Example:
    """A uint8 `[H,W,3]` picture. `labels` is an int16 `[H,W]` mask, a class number, `Boxes` or None."""

    name: str
    image: np.ndarray
    labels: Labels


@dataclass(frozen=True)
class Entry:
    """An Example that has not been read yet."""

    name: str
    image: Path | np.ndarray
    labels: Callable[[], Labels] | Labels = None

    def read_labels(self) -> Labels:
        return self.labels() if callable(self.labels) else self.labels


@dataclass(frozen=True, eq=False)
class Split(Sequence[Example]):
    """`task` says what is labelled, and is None without labels.

    `class_names` is empty where labels only say normal (0), UNKNOWN or VOID. `unknown` defines "unknown" in words,
    and `notes` tell of any file that the reader left out. With a `size`, pictures and masks are resized to it.
    """

    name: str
    entries: Sequence[Entry] = field(repr=False)
    task: Task | None = None
    class_names: tuple[str, ...] = ()
    unknown: str = ""
    notes: tuple[str, ...] = ()
    size: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Split": ...
    def __getitem__(self, index: int | slice) -> "Example | Split":
        if isinstance(index, slice):
            return replace(self, entries=self.entries[index])
        entry = self.entries[index]
        image = read_image(entry.image) if isinstance(entry.image, Path) else entry.image
        labels = entry.read_labels()
        if self.size is not None:
            if isinstance(labels, Boxes):
                raise InputError(f"{self.name} has boxes, which cannot follow a resize: leave the size out.")
            image = np.array(Image.fromarray(image).resize(self.size[::-1], Image.Resampling.BILINEAR))
            if isinstance(labels, np.ndarray):
                mask = Image.fromarray(labels.astype(np.int32)).resize(self.size[::-1], Image.Resampling.NEAREST)
                labels = np.array(mask, np.int16)
        return Example(entry.name, image, labels)

    def without_unknowns(self) -> "Split":
        """The same pictures, with whatever is UNKNOWN as VOID."""
        table = np.array([*range(max(1, len(self.class_names))), VOID, VOID], np.int16)
        return replace(self, entries=self._entries_through(table), unknown="")

    def holding_out(self, classes: Iterable[str | int]) -> "Split":
        """The same pictures with these classes, by name or number, as UNKNOWN. The others are renumbered from 0."""
        held = {self._class_name(item) for item in classes}
        if not held:
            return self
        if held == set(self.class_names):
            raise InputError(f"Every class of {self.name} is held out: keep at least one.")
        return self.in_classes([name for name in self.class_names if name not in held])

    def in_classes(self, names: Sequence[str]) -> "Split":
        """The same pictures numbered by `names`. Classes that are not among them become UNKNOWN."""
        numbers = {name: number for number, name in enumerate(names)}
        # The last two places serve the negative labels.
        table = np.array([*(numbers.get(name, UNKNOWN) for name in self.class_names), UNKNOWN, VOID], np.int16)
        others = ", ".join(name for name in self.class_names if name not in numbers)
        return replace(
            self,
            entries=self._entries_through(table),
            class_names=tuple(names),
            unknown="; ".join(filter(None, [self.unknown, others and f"held out: {others}"])),
        )

    def _entries_through(self, table: np.ndarray) -> list[Entry]:
        return [replace(entry, labels=partial(_renumbered, entry, table)) for entry in self.entries]

    def _class_name(self, item: str | int) -> str:
        if not self.class_names:
            raise InputError(f"{self.name} has no classes, so {item!r} cannot be held out: use data with class labels.")
        if item in self.class_names:
            return str(item)
        if str(item).isdecimal() and int(item) < len(self.class_names):
            return self.class_names[int(item)]
        raise unknown_name(f"class of {self.name}", str(item), self.class_names)


def _renumbered(entry: Entry, table: np.ndarray) -> Labels:
    labels = entry.read_labels()
    if isinstance(labels, Boxes):
        return replace(labels, labels=table[labels.labels].astype(np.int64))
    if isinstance(labels, np.ndarray):
        return table.take(labels)
    return None if labels is None else int(table[labels])


def relative_name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()


def several_parts(folder: Path, parts: Iterable[str]) -> InputError:
    """The error for a path that names a whole data set rather than one of its parts."""
    names = sorted(set(parts))
    return InputError(f"{folder} holds several parts ({', '.join(names)}): name one, as in {folder / names[-1]}.")
