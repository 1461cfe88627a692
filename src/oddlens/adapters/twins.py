"""Copies of modules that share their weights, so that each thread can run and watch its own."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import nn

# Other code may keep state that a copy would split or share, such as a recurrent memory or a closure over a layer.
_KNOWN = ("oddlens.", "torch.nn.", "torchvision.", "timm.", "segmentation_models_pytorch.", "transformers.")


def twins(modules: Sequence[nn.Module]) -> list[Any] | None:
    """None unless they are built from the layers of known libraries alone, with nothing hooked or patched."""
    whole = nn.ModuleList(modules)
    if not all(map(_is_stock, whole.modules())):
        return None
    try:
        return copy.deepcopy([*modules], {id(tensor): tensor for tensor in chain(whole.parameters(), whole.buffers())})
    except (TypeError, RuntimeError):  # an attribute that cannot be copied, such as a lock
        return None


def _is_stock(module: nn.Module) -> bool:
    patched = any(callable(getattr(type(module), name, None)) for name in vars(module))
    hooks = chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
    # transformers gathers outputs through hooks of its own, which keep each thread's apart.
    hooked = any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)
    return type(module).__module__.startswith(_KNOWN) and not patched and not hooked
