"""What each score would cost alone, measured while they all share one forward pass."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from oddlens.monitor import Monitor
from oddlens.refine import Refinement
from oddlens.watcher import Watcher

# Timing has to wait for the device, so only the first batches are timed.
_TIMED_BATCHES = 24


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._seconds: dict[str, list[float]] = defaultdict(list)

    def milliseconds(self, name: str) -> float:
        """The median per frame."""
        return 1000 * statistics.median(self._seconds[name])

    @contextmanager
    def timing(self, name: str, frames: int) -> Iterator[None]:
        if len(self._seconds[name]) >= _TIMED_BATCHES:
            yield
            return
        start = self._now()
        yield
        self._seconds[name].append((self._now() - start) / frames)

    @contextmanager
    def timing_scores(self, monitor: Watcher, frames: int) -> Iterator[None]:
        """Times a call of the monitor as "", and each score as that time less the other scores' own."""
        scores = monitor.scores if isinstance(monitor, Monitor) and len(self._seconds[""]) < _TIMED_BATCHES else {}
        own: Counter[str] = Counter()

        def note(name: str, sign: int, *_: Any) -> None:
            own[name] += sign * self._now()  # type: ignore[assignment]

        with ExitStack() as hooks, self.timing("", frames):
            for name, score in scores.items():
                for part in (score, *(step for step in score.modules() if isinstance(step, Refinement))):
                    hooks.enter_context(part.register_forward_pre_hook(partial(note, name, -1)))
                    hooks.enter_context(part.register_forward_hook(partial(note, name, 1)))
            yield
        for name in scores:
            self._seconds[name].append(max(0, self._seconds[""][-1] - (own.total() - own[name]) / frames))

    def of_score(self, name: str) -> float:
        return self.milliseconds(name if name in self._seconds else "")

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()
