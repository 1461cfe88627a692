"""The keys of a recipe that trains a segmenter, a classifier or a detector."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from oddlens.errors import InputError, OddlensError, first_line, unknown_name
from oddlens.preprocess import Preprocess
from oddlens.training.recipe import RecipePath, Section, Table, merge, read_table, validate

T = TypeVar("T")
MODEL_FILE = "model.safetensors"


class Data(Section):
    train: RecipePath
    test: RecipePath | None = None
    encoding: str | None = None
    hold_out: tuple[int | str, ...] = ()
    limit: PositiveInt | None = None
    flip: bool = True
    shift: NonNegativeInt = 0
    balance_classes: bool = False


class Outliers(Section):
    path: RecipePath
    exclude: RecipePath | None = None
    hold_out_every: Annotated[int, Field(ge=2)] | None = None
    zoom: Annotated[float, Field(ge=1)] = 1.0
    paste_share: Annotated[float, Field(gt=0, le=1)] = 0.5


class Optimizer(Section):
    kind: Literal["sgd", "adamw"] = "adamw"
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    nesterov: bool = False
    warm_up: Annotated[float, Field(ge=0, lt=1)] = 0.0
    decay_every: PositiveInt | None = None


class Term(BaseModel, extra="allow", allow_inf_nan=False):
    """A loss's weight. The other keys go to its constructor."""

    weight: PositiveFloat = 1.0


class Recipe(Section):
    """docs/training.md explains each key."""

    task: Literal["segmenter", "classifier", "detector"]
    out: RecipePath
    start: RecipePath | None = None
    cache: RecipePath | None = None
    head_only: bool = False
    seed: NonNegativeInt = 0
    precision: Literal["float32", "bfloat16"] = "float32"
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch_size: PositiveInt
    outlier_batch_size: PositiveInt = 256
    save_every: PositiveInt = 200
    model: Table = Field(default_factory=dict)
    preprocess: Preprocess = Preprocess()
    data: Data
    outliers: Outliers | None = None
    optimizer: Optimizer = Optimizer()
    losses: dict[str, Term] = Field(default_factory=dict)
    fine_tuning: Table = Field(default_factory=dict, exclude=True)
    methods: dict[str, Table] = Field(default_factory=dict, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_preprocessing(cls, table: Table) -> Table:
        for key in table["preprocess"] if isinstance(table.get("preprocess"), dict) else ():
            if key not in Preprocess.model_fields:
                raise unknown_name("key in [preprocess]", key, Preprocess.model_fields)
        return table

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise InputError("the length of training is missing: add `epochs` or `steps`.")
        if self.start is None and "kind" not in self.model:
            raise InputError("the model is missing: add [model] with a `kind`, or `start` with a checkpoint.")
        if self.head_only and (self.task != "detector" or self.start is None):
            raise InputError("`head_only` fine-tunes a trained detector: give `start`, or remove it.")
        return self


def load_recipe(path: Path, method: str | None = None, changes: Mapping[str, Any] | None = None) -> Recipe:
    """A `method` fine-tunes the recipe's own result, with the keys of [fine_tuning] and [methods.NAME] laid over it."""
    table, changes = read_table(path), changes or {}
    if method is not None:
        plain = validate(table, Recipe, path)
        if not plain.methods:
            raise InputError(f"{path} has no [methods]: leave out --method.")
        if method not in plain.methods:
            raise unknown_name("method", method, plain.methods)
        table |= {"start": plain.out / MODEL_FILE, "out": plain.out / method}
        for layer in (plain.fine_tuning, plain.methods[method]):
            table = _overlaid(table, layer)
    return validate(_overlaid(table, changes), Recipe, path)


def _overlaid(table: Table, layer: Mapping[str, Any]) -> Table:
    # `steps` outranks `epochs`, so new epochs have to clear inherited steps.
    return merge(table | {"steps": None} if "epochs" in layer else table, layer)


def construct(make: Callable[..., T], settings: Mapping[str, Any], section: str, **known: Any) -> T:
    """Call a model's or a loss's constructor with a recipe's table, and with those of `known` that it takes."""
    parameters = inspect.signature(make).parameters
    for key in settings:
        if key not in parameters or key in known:
            raise unknown_name(f"key in [{section}]", key, parameters.keys() - known.keys())
    try:
        return make(**settings, **{key: value for key, value in known.items() if key in parameters})
    except OddlensError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot use the recipe's [{section}] ({first_line(error)}): check its values.") from error
