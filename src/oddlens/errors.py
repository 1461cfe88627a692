"""The errors that oddlens raises on purpose. Each is one line that names the cause and the fix."""

import importlib
from collections.abc import Iterable
from difflib import get_close_matches
from types import ModuleType

from pydantic import ValidationError


class OddlensError(Exception):
    """Something that the user can put right. The CLI prints it without a traceback."""


class InputError(OddlensError, ValueError):
    """A file, folder, array or setting cannot be used."""


class ModelError(OddlensError, ValueError):
    """The model cannot be loaded or read, or is not the one that the monitor was fitted on."""


class NotFittedError(OddlensError, RuntimeError):
    """A score or monitor was used before `fit`."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a mistyped name, with the nearest right one."""
    names = sorted(known)
    close = get_close_matches(name, names, n=1)
    fix = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}."
    return InputError(f"Unknown {what} {name!r}: {fix}")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OddlensError(f"This needs {module}, which is optional: run pip install 'oddlens[{extra}]'.") from error
