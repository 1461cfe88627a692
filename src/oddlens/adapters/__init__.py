"""Adapters run a model once, and return its answer with the Evidence behind it."""

from oddlens.adapters.base import Adapter, Output, Task, Wiring, placement
from oddlens.adapters.discovery import discover, make_adapter

__all__ = ["Adapter", "Output", "Task", "Wiring", "discover", "make_adapter", "placement"]
