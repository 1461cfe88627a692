"""Sharing work among the processes that torchrun starts. With one process, each helper does the plain thing."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from oddlens.errors import InputError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def join() -> None:
    """Join torchrun's process group, if torchrun started this process."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("gloo")


@contextmanager
def joined() -> Iterator[None]:
    """`join`, and leave together at the end, so that no process exits while another still talks to it."""
    join()
    yield
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def shard(items: Iterable[T]) -> Iterator[tuple[int, T]]:
    """This process's items, each with its place in the whole."""
    return islice(enumerate(items), rank(), None, world_size())


def gather(value: T) -> list[T]:
    """Every process's value, in rank order, on every process."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def pick_device(name: str = "auto") -> torch.device:
    """`auto` is this process's CUDA device, else Apple's, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if name == "cuda" and torch.cuda.is_available():
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Device {name!r} is not available here: use auto, cpu, cuda, cuda:N or mps.") from error
