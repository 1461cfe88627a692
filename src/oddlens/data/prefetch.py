"""Overlapping decoding and writing with the calling thread's work, since torch's thread pool is slower on another."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Semaphore
from typing import TypeVar

T = TypeVar("T")


def prefetch(items: Iterable[T], ahead: int = 2) -> Iterator[T]:
    """`items` in order, made by another thread at most `ahead` early. Errors surface where they belong."""
    source = ([item] for item in items)
    with ThreadPoolExecutor(1) as worker:
        pending = deque(worker.submit(next, source, None) for _ in range(ahead))
        while boxed := pending.popleft().result():
            pending.append(worker.submit(next, source, None))
            yield boxed[0]


def hand_over(items: Iterable[T], consume: Callable[[Iterator[T]], None], behind: int = 2) -> None:
    """`consume(items)` on another thread, at most `behind` late. An error on either side stops both."""
    queue: SimpleQueue[list[T] | None] = SimpleQueue()
    room = Semaphore(behind)

    def received() -> Iterator[T]:
        while boxed := queue.get():
            room.release()
            yield boxed[0]
        if boxed is None:  # The items broke off, and must not pass for complete.
            raise CancelledError

    with ThreadPoolExecutor(1) as worker:
        consuming = worker.submit(consume, received())
        consuming.add_done_callback(lambda _: room.release())
        ending: list[T] | None = None
        try:
            for item in items:
                room.acquire()
                if consuming.done():
                    break
                queue.put([item])
            ending = []
        finally:
            queue.put(ending)
    consuming.result()
