"""Several frames at once, each on its own share of the CPU's threads.

Threads that share one frame wait for each other at every step, and all stall when decoding or writing takes a core.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

import torch

from oddlens.watcher import Watcher

T = TypeVar("T")
R = TypeVar("R")
# A slower model hardly notices decoding and writing, and its activations may be too large to hold several times.
_SLOW_SECONDS = 1.5


def in_lanes(monitor: Watcher, work: Callable[[Watcher, T], R], items: Iterable[T], most: int) -> Generator[R]:
    """`work(monitor, item)` for each item, in order, with at `most` so many at once."""
    threads, items = torch.get_num_threads(), iter(items)
    lanes, start = min(threads, most), time.perf_counter()
    first = [work(monitor, item) for item in islice(items, 1)]
    quick = time.perf_counter() - start < _SLOW_SECONDS
    yield from first
    waiting = deque(islice(items, 2 * lanes if quick and lanes > 1 else 0))
    twins = [monitor.for_lane(threads // lanes) for _ in range(lanes)] if len(waiting) == 2 * lanes else []
    items = chain((waiting.popleft() for _ in range(len(waiting))), items)
    if twins and all(twins):
        yield from _at_once(twins, work, items, threads)
    else:
        yield from (work(monitor, item) for item in items)


def _at_once(twins: list[Any], work: Callable[[Watcher, T], R], items: Iterable[T], threads: int) -> Generator[R]:
    lanes, lane = len(twins), threading.local()

    def open_lane() -> None:
        lane.monitor = twins.pop()
        torch.get_num_threads()  # A thread's first use of torch would reset the number.
        torch.set_num_threads(threads // lanes)

    pool = ThreadPoolExecutor(lanes, initializer=open_lane)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(lambda given: work(lane.monitor, given), item))
            if len(pending) == 2 * lanes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the lanes' setting also became that of any new thread
