"""Progress bars. The library is silent until the CLI turns them on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")
_bars: ContextVar[Progress | None] = ContextVar("bars", default=None)


@contextmanager
def showing_progress() -> Iterator[None]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        token = _bars.set(bars)
        try:
            yield
        finally:
            _bars.reset(token)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    bars = _bars.get()
    if bars is None:
        yield from items
        return
    task = bars.add_task(description, total=total)
    try:
        yield from bars.track(items, total=total, task_id=task)
    finally:
        bars.remove_task(task)


def say(message: str) -> None:
    """One line of news, above the bars."""
    if (bars := _bars.get()) is not None:
        bars.console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)
