"""Video in and out, a frame at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddlens.data.images import check_size
from oddlens.errors import InputError, first_line
from oddlens.files import atomic_file

VIDEO_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in ["mp4", "m4v", "mov", "avi", "mkv", "webm", "mpg", "mpeg", "mts", "m2ts", "ts", "wmv", "flv"]
)
# Real containers only: FFmpeg's playlist formats would open other files and addresses.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegts,asf,flv,h264,hevc"
_TICKS = 90_000


@dataclass(frozen=True)
class VideoFrame:
    number: int
    seconds: float
    decoded: Any

    def pixels(self) -> NDArray[np.uint8]:
        """Upright RGB `[H,W,3]`."""
        return np.ascontiguousarray(
            np.rot90(self.decoded.to_ndarray(format="rgb24"), round(self.decoded.rotation / 90))
        )


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def read_video(path: Path) -> Iterator[VideoFrame]:
    """Every frame, timed from the first. A cut-off or damaged file gives what it has, then raises."""
    import av

    count, seconds = 0, 0.0
    try:
        with path.open("rb") as file, av.open(file, "r", options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.video:
                raise InputError(f"{path} has no picture: give a video or an image.")
            stream = container.streams.video[0]
            check_size(stream.codec_context.height or 1, stream.codec_context.width or 1, path)
            period, start, packets = 1 / float(stream.guessed_rate or 25), None, 0
            for packet in container.demux(stream):
                packets += packet.size > 0
                for frame in packet.decode():
                    assert isinstance(frame, av.VideoFrame)
                    time = count * period if frame.time is None else frame.time
                    start = time if start is None else start
                    seconds = time - start
                    yield VideoFrame(count, seconds, frame)
                    count += 1
            cut = _is_cut_off(container, stream, packets, seconds + period)
    except (av.FFmpegError, OSError) as error:
        where = f" after {count} frames" if count else ""
        reason = error.strerror or first_line(error)
        raise InputError(f"Cannot read {path}{where} ({reason}): it is cut off, damaged or no video.") from error
    if cut or not count:
        raise InputError(f"{path} ends early, after {count} frames ({seconds:.1f} s): copy it again, or trim it.")


def _is_cut_off(container: Any, stream: Any, packets: int, seconds: float) -> bool:
    """Whether the header promised more than the file gave."""
    if container.format.name.startswith("mov") and stream.frames:
        return packets < len(stream.index_entries)
    promised = float(stream.frames * stream.time_base) if container.format.name == "avi" else 0
    if container.format.name.startswith("matroska") and len(container.streams) == 1:
        promised = (container.duration or 0) / 1e6 - float((stream.start_time or 0) * stream.time_base)
    elif container.format.name.startswith("matroska") and "DURATION" in stream.metadata:
        hours, minutes, rest = stream.metadata["DURATION"].split(":")
        promised = 3600 * float(hours) + 60 * float(minutes) + float(rest)
    return seconds < promised - max(0.25, 2 * seconds / max(packets, 1))


class VideoWriter:
    def __init__(self, container: Any) -> None:
        self._container = container
        self._stream: Any = None
        self._tick = -1

    def write(self, pixels: NDArray[np.uint8], seconds: float) -> None:
        import av

        if self._stream is None:
            # No B-frames, so that separately written pieces can be joined without encoding them again.
            options = {"preset": "ultrafast", "crf": "23", "tune": "zerolatency"}
            self._stream = self._container.add_stream("libx264", options=options)
            codec = self._stream.codec_context
            codec.height, codec.width = (side + side % 2 for side in pixels.shape[:2])
            codec.pix_fmt, codec.time_base, codec.thread_count = "yuv420p", Fraction(1, _TICKS), 1
        frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
        self._tick = max(self._tick + 1, round(seconds * _TICKS))
        frame.pts, frame.time_base = self._tick, Fraction(1, _TICKS)
        self._container.mux(self._stream.encode(frame))

    def flush(self) -> None:
        if self._stream is not None:
            self._container.mux(self._stream.encode())


@contextmanager
def write_video(path: Path) -> Iterator[VideoWriter]:
    """H.264 in MP4, each frame at its own time. The file appears only when it is whole."""
    import av

    with atomic_file(path) as scratch, scratch.open("wb") as file, av.open(file, "w", format="mp4") as container:
        writer = VideoWriter(container)
        yield writer
        writer.flush()


def join_videos(pieces: Sequence[tuple[Path, float]], path: Path) -> None:
    """One video from files that `write_video` made, each with its start in seconds. Nothing is encoded again."""
    import av

    with atomic_file(path) as scratch, scratch.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream, last = None, -1
        for piece, start in pieces:
            with piece.open("rb") as source, av.open(source, "r", format="mp4") as part:
                stream = stream or container.add_stream_from_template(part.streams.video[0])
                for packet in part.demux(video=0):
                    if packet.pts is not None:
                        packet.pts = packet.dts = last = max(last + 1, packet.pts + round(start * _TICKS))
                        packet.stream = stream
                        container.mux(packet)
