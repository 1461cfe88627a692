"""Several frames at once, each on its own share of the CPU's threads.

Threads that share one frame wait for each other at every step, and all stall when decoding or writing takes a core.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

import torch

from oddlens.watcher import Watcher

T = TypeVar("T")
R = TypeVar("R")


def in_lanes(monitor: Watcher, work: Callable[[Watcher, T], R], items: Iterable[T], most: int) -> Generator[R]:
    """`work(monitor, item)` for each item, in order, with at `most` so many at once."""
    threads, items = torch.get_num_threads(), iter(items)
    lanes = min(threads, most)
    first = deque(islice(items, 2 * lanes if lanes > 1 else 0))
    shared = monitor.for_lanes(threads // lanes) if len(first) == 2 * lanes else None
    items = chain((first.popleft() for _ in range(len(first))), items)
    if shared is None:
        yield from (work(monitor, item) for item in items)
        return
    pool = ThreadPoolExecutor(lanes, initializer=_keep_to, initargs=(threads // lanes,))
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, shared, item))
            if len(pending) == 2 * lanes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the lanes' setting also became that of any new thread


def _keep_to(threads: int) -> None:
    torch.get_num_threads()  # A thread's first use of torch would reset the number.
    torch.set_num_threads(threads)
