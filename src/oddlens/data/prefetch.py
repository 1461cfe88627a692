"""Overlapping decoding with inference."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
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
