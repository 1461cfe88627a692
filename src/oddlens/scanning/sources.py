"""The files of a scan, each with a name for its outputs that no other file shares."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from oddlens.data.images import IMAGE_SUFFIXES, list_images
from oddlens.data.video import VIDEO_SUFFIXES, is_video
from oddlens.errors import InputError


@dataclass(frozen=True, slots=True)
class Source:
    path: Path
    stem: str  # below overlays/ and maps/, without an extension

    def stamp(self) -> str:
        """Changes when the file does."""
        status = self.path.stat() if self.path.exists() else None
        return f"{status.st_size} {status.st_mtime_ns}" if status else "missing"


def find_sources(inputs: Sequence[Path]) -> list[Source]:
    named: dict[Path, Path] = {}
    for given in inputs:
        if given.is_dir():
            prefix = Path(given.resolve().name if len(inputs) > 1 else "")
            files = list_images(given, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
            named |= {file: prefix / file.relative_to(given) for file in files}
        elif given.is_file():
            named.setdefault(given, Path(given.name))
        else:
            raise InputError(f"No file or folder at {given}: check the path.")
    if not named:
        raise InputError("There is nothing to scan: give images, folders or videos.")
    # Names are compared without case, as some file systems do.
    stems = Counter(_key(name.with_suffix("")) for name in named.values())
    folders = {_key(parent) for name in named.values() for parent in name.parents}
    taken: set[str] = set()
    sources = []
    for path, name in named.items():
        # A video's maps fill a folder of its own name.
        shared = stems[_key(name.with_suffix(""))] > 1 or (is_video(path) and _key(name.with_suffix("")) in folders)
        stem = (name if shared else name.with_suffix("")).as_posix()
        stem = next(s for s in chain([stem], (f"{stem}-{n}" for n in count(2))) if s.casefold() not in taken)
        taken.add(stem.casefold())
        sources.append(Source(path, stem))
    return sources


def _key(name: Path) -> str:
    return name.as_posix().casefold()
