"""Reading TOML recipes: `base` files, changes from the command line, paths relative to the file, and validation."""

import tomllib
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from oddlens.errors import InputError, first_line, unknown_name
from oddlens.files import read_text

MAX_RECIPE_BYTES = 1 << 20
Table = dict[str, Any]
S = TypeVar("S", bound=BaseModel)


class _Text(str):
    """A string that remembers the folder of the file it was written in, in case it turns out to be a path."""

    folder = Path()


def _locate(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # In double quotes, TOML reads the middle of "data\train" as a tab.
    if any(character < " " for character in value):
        raise InputError(f"The path {str(value)!r} holds a control character: Windows paths need 'single quotes'.")
    return (getattr(value, "folder", Path()) / Path(value.replace("\\", "/")).expanduser()).resolve()


RecipePath = Annotated[Path, BeforeValidator(_locate)]


class Section(BaseModel):
    """A table of a recipe. A mistyped key is refused, with the nearest right one."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                raise unknown_name("key", key, cls.model_fields)
        return table


def merge(table: Mapping[str, Any], changes: Mapping[str, Any]) -> Table:
    """Tables merge key by key, and anything else is replaced."""
    merged = dict(table)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def _from_folder(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {key: _from_folder(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_from_folder(item, folder) for item in value]
    if isinstance(value, str):
        value = _Text(value)
        value.folder = folder
    return value


def read_table(path: Path, _heirs: tuple[Path, ...] = ()) -> Table:
    """The recipe's keys, laid over those of the file or files that its `base` names."""
    if path.resolve() in _heirs:
        raise InputError(f"{path} is its own base: remove one `base` key.")
    if path.is_file() and path.stat().st_size > MAX_RECIPE_BYTES:
        raise InputError(f"{path} is over {MAX_RECIPE_BYTES >> 20} MiB, too large for a recipe: give a .toml file.")
    try:
        table = _from_folder(tomllib.loads(read_text(path)), path.parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML ({first_line(error)}): correct it. Windows paths need 'single quotes'."
        ) from error
    bases = table.pop("base", [])
    bases = bases if isinstance(bases, list) else [bases]
    if not all(isinstance(base, str) for base in bases):
        raise InputError(f"{path}: base must name a recipe file, or a list of them.")
    return reduce(merge, [*(read_table(_locate(base), (*_heirs, path.resolve())) for base in bases), table])


def parse_changes(settings: Iterable[str]) -> Table:
    """`optimizer.learning_rate=0.1` and the like, as a table. A value that is not TOML is text."""
    changes: Table = {}
    for setting in settings:
        keys, equals, text = setting.partition("=")
        if not equals or not keys.strip():
            raise InputError(
                f"Cannot read the setting {setting!r}: write KEY=VALUE, as in optimizer.learning_rate=0.1."
            )
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text.strip()
        for key in reversed(keys.split(".")):
            value = {key.strip(): value}
        changes = merge(changes, value)
    return changes


def validate(table: Table, schema: type[S], path: Path) -> S:
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            raise InputError(f"{path} lacks the key {place}: add it.") from error
        message = problem["msg"].removeprefix("Value error, ")
        raise InputError(f"{path}: {place}: {message}" if place else f"{path}: {message}") from error


def read_recipe(path: Path, schema: type[S], changes: Mapping[str, Any] | None = None) -> S:
    return validate(merge(read_table(path), changes or {}), schema, path)
