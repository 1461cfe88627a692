"""What the values in a mask mean. Every encoding, built in or stated by the user, is one line of `meaning=values`."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from oddlens.data.images import read_mask
from oddlens.errors import InputError
from oddlens.evidence import UNKNOWN, VOID

Colour = tuple[int, int, int]
MAX_VALUE = 65535
MAX_CLASSES = 10_000
EXAMPLE = "'normal=0 unknown=1 void=255'"
_UNLISTED = -3
_SPECIAL = {"normal": 0, "unknown": UNKNOWN, "void": VOID}

_CAMVID = "sky building pole road pavement tree sign fence car pedestrian bicyclist"
_CITYSCAPES = (
    "road sidewalk building wall fence pole traffic-light traffic-sign vegetation terrain sky person rider car truck "
    "bus train motorcycle bicycle"
)
_CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
_STREETHAZARDS = "sky building fence other pedestrian pole road-line road sidewalk vegetation car wall traffic-sign"


def _numbered(names: str, values: "range | tuple[int, ...]", skip: tuple[int, ...] = ()) -> str:
    return " ".join(f"{name}={value}" for name, value in zip(names.split(), values, strict=True) if value not in skip)


# Each name gives its statement and its definition of "unknown".
NAMED = {
    "binary": ("normal=0 unknown=255", "mask value 255"),
    "camvid": (f"{_numbered(_CAMVID, range(11))} void=11,255 unknown=12", "any pasted animals (mask value 12)"),
    "cityscapes": (f"{_numbered(_CITYSCAPES, _CITYSCAPES_IDS)} void=0-6,9,10,14-16,18,29,30,255", ""),
    "cityscapes-train-ids": (f"{_numbered(_CITYSCAPES, range(19))} void=255", ""),
    "muad": (
        f"{_numbered(_CITYSCAPES, range(19))} unknown=19,20 void=21,255",
        "animals and objects (MUAD labels 19 and 20), as in the Energy-Aware NECO paper",
    ),
    "muad-torch-uncertainty": (
        f"{_numbered(_CITYSCAPES, range(19), skip=(12, 16, 17, 18))} unknown=12,16-20 void=21,255",
        "riders, trains, two-wheelers, animals and objects (MUAD labels 12 and 16-20), as in torch-uncertainty",
    ),
    "road-anomaly": ("normal=0 unknown=2", "anomalies (mask value 2)"),
    "smiyc": ("normal=0 unknown=1 void=255", "anomalies (mask value 1)"),
    "streethazards": (f"{_numbered(_STREETHAZARDS, range(1, 14))} unknown=14", "anomalies (mask value 14)"),
}


@dataclass(frozen=True)
class Encoding:
    name: str
    labels: dict[int | Colour, int]
    class_names: tuple[str, ...]
    unknown: str

    @cached_property
    def _palette(self) -> dict[Colour, int] | None:
        colours = [value for value in self.labels if isinstance(value, tuple)]
        # Colours get values past any that a file can hold, so that a mask of numbers is never read as colours.
        return {colour: value for value, colour in enumerate(colours, MAX_VALUE + 1)} or None

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.full(MAX_VALUE + len(self.labels) + 2, _UNLISTED, np.int16)
        for value, label in self.labels.items():
            table[(self._palette or {})[value] if isinstance(value, tuple) else value] = label
        return table

    def read(self, mask: Path, photo: Path) -> np.ndarray:
        """The int16 labels in a mask file."""
        values = read_mask(mask, photo, palette=self._palette)
        labels = self._table.take(values, mode="clip")
        if labels.min() == _UNLISTED or values.min() < 0:
            value = values[(labels == _UNLISTED) | (values < 0)][0]
            raise InputError(
                f"{mask} holds the value {value}, which the encoding {self.name!r} does not define: "
                f"correct the mask, or state what every value means, as in --encoding {EXAMPLE}."
            )
        return labels


def parse_encoding(text: str) -> Encoding:
    """A name from `NAMED`, or a statement such as `road=0 car=1,2 unknown=3-5 void=255` or `unknown=#ff0000 ...`.

    `classes=0-18` makes each value a class of its own.
    """
    name = " ".join(text.split())
    statement, unknown = NAMED.get(name, (name, ""))
    labels: dict[int | Colour, int] = {}
    classes: dict[str, int] = {}
    meanings = set()
    for term in re.findall(r"[^\s;]+", re.sub(r" ?([=,]) ?", r"\1", statement)):
        meaning, _, listed = term.partition("=")
        meanings.add(meaning)
        if meaning == "unknown":
            unknown = unknown or f"mask value {listed}"
        for value in _values(listed, term):
            if value in labels:
                raise InputError(f"The encoding gives {value} two meanings: list each value once.")
            class_name = str(value) if meaning == "classes" else meaning
            labels[value] = _SPECIAL[meaning] if meaning in _SPECIAL else classes.setdefault(class_name, len(classes))
    if len(classes) > MAX_CLASSES or ("normal" in meanings) == bool(classes):
        raise InputError(f"An encoding needs either normal=... or 1 to {MAX_CLASSES} classes, as in {EXAMPLE}.")
    if len({type(value) for value in labels}) > 1:
        raise InputError("The encoding mixes numbers and colours: use one kind.")
    return Encoding(name, labels, tuple(classes), unknown)


def _values(listed: str, term: str) -> list[int | Colour]:
    values: list[int | Colour] = []
    for item in listed.split(","):
        span = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", item)
        if re.fullmatch(r"#[0-9a-fA-F]{6}", item):
            red, green, blue = bytes.fromhex(item[1:])
            values.append((red, green, blue))
        elif span and int(span[1]) <= int(span[2] or span[1]) <= MAX_VALUE and len(values) <= MAX_VALUE:
            values += range(int(span[1]), int(span[2] or span[1]) + 1)
        else:
            raise InputError(
                f"Cannot read {term!r} as an encoding: write it like {EXAMPLE}, or use {', '.join(NAMED)}."
            )
    return values
