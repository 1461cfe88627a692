"""The frames that this process still has to look at, decoded."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from torch import Tensor

from oddlens import distributed
from oddlens.batches import picture
from oddlens.data.video import is_video, read_video
from oddlens.errors import InputError
from oddlens.scanning.sources import Source

PIECE_FRAMES = 32


@dataclass(frozen=True)
class Frame:
    """`place` is the sequence (a video, or a folder of photos) and the position in it.

    A frame that is not `wanted` is only looked at to tell how long the next frames' objects have been there.
    """

    source: Source
    piece: int
    place: tuple[Any, int]
    wanted: bool
    seconds: float | None = None
    pixels: Tensor | None = None
    error: str | None = None


def frames_to_scan(sources: Sequence[Source], done: Collection[tuple[str, int]], consecutive: int) -> Iterator[Frame]:
    # Photos that depend on their neighbours are shared out in runs, so that few are looked at twice.
    run = PIECE_FRAMES if consecutive > 1 else 1

    def wanted(index: int, piece: int = 0) -> bool:
        mine = (index // run + piece) % distributed.world_size() == distributed.rank()
        return mine and index < len(sources) and (sources[index].stem, piece) not in done

    for index, source in enumerate(sources):
        if is_video(source.path):
            yield from _video_frames(source, lambda piece, index=index: wanted(index, piece), consecutive)  # type: ignore[misc]
        elif any(map(wanted, range(index, index + consecutive))):
            frame = Frame(source, 0, (source.path.parent, index), wanted(index))
            try:
                yield replace(frame, pixels=picture(source.path))
            except InputError as error:
                yield replace(frame, error=str(error))


def _video_frames(source: Source, wanted: Callable[[int], bool], consecutive: int) -> Iterator[Frame]:
    numbers = count()
    try:
        for frame, number in zip(read_video(source.path), numbers, strict=False):
            piece = number // PIECE_FRAMES
            if any(map(wanted, range(piece, (number + consecutive - 1) // PIECE_FRAMES + 1))):
                yield Frame(source, piece, (source.path, number), wanted(piece), frame.seconds, picture(frame))
    except InputError as error:
        number = next(numbers)
        piece = -(-number // PIECE_FRAMES)  # one of its own, after the last frame
        yield Frame(source, piece, (source.path, number), wanted(piece), error=str(error))
