"""Modules that can be rebuilt from plain JSON, so that no file needs a pickle or names code to import."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from oddlens.errors import InputError, first_line, unknown_name


class Part(nn.Module):
    """A module that remembers its constructor's arguments: JSON values, other Parts, or lists of them.

    Defining a subclass registers it under its class name, which is all that a file stores of it.
    """

    kinds: ClassVar[dict[str, type["Part"]]] = {}
    arguments: dict[str, Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A user's class of the same name must not change what oddlens's own files mean.
        if not Part.kinds.get(cls.__name__, cls).__module__.startswith("oddlens.") or cls.__name__ not in Part.kinds:
            Part.kinds[cls.__name__] = cls
        if "__init__" in cls.__dict__:
            cls.__init__ = _recording(cls.__init__)  # type: ignore[method-assign]

    def config(self) -> dict[str, Any]:
        name = type(self).__name__
        if Part.kinds[name].__module__ != type(self).__module__:
            raise InputError(f"Cannot save {name}: another class has that name. Rename yours.")
        return {"kind": name} | {key: _encode(value) for key, value in getattr(self, "arguments", {}).items()}


def _recording(init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)

    @functools.wraps(init)
    def wrapper(self: Part, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        # Defaults are stored too, so that changing one never changes a saved file. The outermost call wins.
        bound.apply_defaults()
        self.arguments = dict(list(bound.arguments.items())[1:])

    return wrapper


def _encode(value: Any) -> Any:
    if isinstance(value, Part):
        return value.config()
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"Cannot save an argument of type {type(value).__name__}: use numbers, text, lists or buffers.")


def build(config: Any) -> Any:
    """The inverse of `Part.config`. Only classes that are already imported can be built."""
    if isinstance(config, list):
        return [build(item) for item in config]
    if not isinstance(config, dict):
        return config
    arguments = {key: build(value) for key, value in config.items()}
    kind = str(arguments.pop("kind", ""))
    if kind not in Part.kinds:
        raise unknown_name("part (import its class first if it is your own)", kind, Part.kinds)
    try:
        return Part.kinds[kind](**arguments)
    except TypeError as error:
        raise InputError(f"Cannot build {kind} ({first_line(error)}): check its arguments.") from error


def restore(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """`load_state_dict` for modules whose buffers only get their shape from fitting."""
    for name, _ in list(module.named_buffers(remove_duplicate=False)):
        if name in state:
            owner, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(owner), leaf, state[name].clone())
    module.load_state_dict(state)
