"""What a Score is, and how scores compose."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from oddlens.errors import InputError, NotFittedError
from oddlens.evidence import Evidence
from oddlens.parts import Part
from oddlens.refine import Refinement
from oddlens.sample import Sample

S = TypeVar("S", bound="Score")
# A tile's widest intermediate holds about this many floats, so that it stays in the CPU's cache.
_TILE_FLOATS = 1 << 19
_LEAST_TILE = 256


class Score(Part):
    """From Evidence `[N,D,...]` to `[N,...]`, larger for more unusual input.

    A subclass writes `forward`. If it has state, it names the buffers with `declare` and sets them in `fit`.
    """

    uses_features = True
    uses_logits = True

    def fit(self, sample: Sample) -> None:
        """Learn what is normal. Scores without state need not."""

    def declare(self, *names: str) -> None:
        """Buffers that stay empty until `fit`."""
        for name in names:
            self.register_buffer(name, torch.empty(0))

    @property
    def fitted(self) -> bool:
        return all(buffer.numel() for buffer in self.buffers())

    def require_fitted(self) -> None:
        if not self.fitted:
            raise NotFittedError(f"{type(self).__name__} is not fitted: call fit with normal data first.")

    def logits_of(self, evidence: Evidence) -> Tensor:
        if not evidence.logits.shape[1]:
            raise InputError(f"{type(self).__name__} needs logits, and this model has no head: use a feature score.")
        return evidence.logits

    def normal_scores(self, sample: Sample, rows: int | None = None) -> Tensor:
        """What normal data scores, from the first `rows` of the sample that this score was fitted on."""
        return self(sample.evidence[:rows])

    def row_width(self) -> int:
        """Floats per row in the largest intermediate, where that is wider than the evidence."""
        return 1

    def refine(self, grid: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        """A map's spatial clean-up. See `Refined`."""
        return grid

    def scene(self, grid: Tensor, evidence: Evidence) -> Tensor:
        """`[B]`: how unfamiliar each frame is as a whole, from its unrefined map."""
        return lower_quantile(grid.flatten(1), 0.3)

    def __rmul__(self, weight: float) -> "Weighted":
        scores, weights = _terms(self)
        return Weighted(scores, [weight * each for each in weights])

    __mul__ = __rmul__

    def __add__(self, other: "Score") -> "Weighted":
        (scores, weights), (more_scores, more_weights) = _terms(self), _terms(other)
        return Weighted(scores + more_scores, weights + more_weights)


def lower_quantile(values: Tensor, share: float) -> Tensor:
    """Per row of `[B,P]`, from 1,021 evenly spread entries: cheap on any grid, and of fixed size in an export."""
    count = 1021
    spread = torch.arange(count, device=values.device) * values.shape[1] // count
    return values[:, spread].topk(math.ceil(share * count), largest=False).values[:, -1]


def pointwise(forward: Callable[[S, Evidence], Tensor]) -> Callable[[S, Evidence], Tensor]:
    """Makes a `forward` written for float32 `[B,D,P]` valid for images, boxes and maps of any precision.

    On the CPU it runs on cache-sized tiles, channel-first, which is several times faster than whole maps.
    """

    @functools.wraps(forward)
    def tiled(self: S, evidence: Evidence) -> Tensor:
        self.require_fitted()
        if self.uses_logits:
            self.logits_of(evidence)
        features = evidence.features
        shape = (features.shape[0], *features.shape[2:])
        flat = evidence.map(lambda tensor: tensor.T[None] if tensor.ndim == 2 else tensor.flatten(2))
        with torch.autocast(features.device.type, enabled=False):
            if torch.compiler.is_exporting():
                return forward(self, flat.map(Tensor.float)).reshape(shape)
            width = max(features.shape[1] * self.uses_features, evidence.logits.shape[1], self.row_width())
            budget = _TILE_FLOATS * torch.get_num_threads() if features.is_cpu else _TILE_FLOATS << 8
            step = max(_LEAST_TILE, budget // width)
            positions = flat.features.shape[2]
            images = max(1, step // max(1, positions))
            tiles = [
                forward(self, _tile(flat, slice(image, image + images), slice(start, start + step)))
                for image in range(0, len(flat), images)
                for start in range(0, positions, step)
            ]
        if not tiles:
            return features.new_empty(shape, dtype=torch.float32)
        return torch.cat([tile.flatten() for tile in tiles]).reshape(shape)

    return tiled


def _tile(evidence: Evidence, images: slice, positions: slice) -> Evidence:
    return evidence.map(lambda tensor: tensor[images, :, positions].float())


class Standardized(Score):
    """(score - its mean) / its standard deviation, both taken on the normal sample."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, score: Score) -> None:
        super().__init__()
        self.score = score
        self.declare("mean", "deviation")

    def fit(self, sample: Sample) -> None:
        self.score.fit(sample)
        with torch.no_grad():
            deviation, mean = torch.std_mean(self.score.normal_scores(sample).double(), correction=0)
        if not deviation > 1e-6 * mean.abs():
            raise InputError(
                f"{type(self.score).__name__} is the same on all the normal data, so it cannot be standardised: "
                "fit on more varied images, or choose another score."
            )
        self.mean, self.deviation = mean.float(), deviation.float()

    def normal_scores(self, sample: Sample, rows: int | None = None) -> Tensor:
        return (self.score.normal_scores(sample, rows) - self.mean) / self.deviation

    def forward(self, evidence: Evidence) -> Tensor:
        self.require_fitted()
        return (self.score(evidence) - self.mean) / self.deviation


def standardized(score: Score) -> Standardized:
    return Standardized(score)


class Weighted(Score):
    """A weighted sum, usually written as `0.6 * a + 0.4 * b`."""

    def __init__(self, scores: Sequence[Score], weights: Sequence[float]) -> None:
        super().__init__()
        self.scores = cast(Sequence[Score], nn.ModuleList(scores))
        self.weights = list(weights)

    def fit(self, sample: Sample) -> None:
        for score in self.scores:
            score.fit(sample)

    def normal_scores(self, sample: Sample, rows: int | None = None) -> Tensor:
        return self._sum([score.normal_scores(sample, rows) for score in self.scores])

    def forward(self, evidence: Evidence) -> Tensor:
        return self._sum([score(evidence) for score in self.scores])

    def _sum(self, values: list[Tensor]) -> Tensor:
        return functools.reduce(torch.add, [weight * value for weight, value in zip(self.weights, values, strict=True)])


def _terms(score: Score) -> tuple[list[Score], list[float]]:
    if isinstance(score, Refined):
        raise InputError("A refined score cannot be a term of a sum: combine the scores first, then refine the sum.")
    return (list(score.scores), score.weights) if type(score) is Weighted else ([score], [1.0])


class Refined(Score):
    """A score whose maps go through `steps`. Images and boxes have no neighbours, and keep the plain score."""

    def __init__(self, score: Score, steps: Sequence[Refinement]) -> None:
        super().__init__()
        self.score = score
        self.steps = cast(Sequence[Refinement], nn.ModuleList(steps))

    def fit(self, sample: Sample) -> None:
        self.score.fit(sample)
        for step in self.steps:
            step.fit(sample)

    def normal_scores(self, sample: Sample, rows: int | None = None) -> Tensor:
        return self.score.normal_scores(sample, rows)

    def forward(self, evidence: Evidence) -> Tensor:
        return self.score(evidence)

    def refine(self, grid: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        grid = self.score.refine(grid, evidence, image)
        for step in self.steps:
            grid = step(grid, evidence, image)
        return grid

    def scene(self, grid: Tensor, evidence: Evidence) -> Tensor:
        return self.score.scene(grid, evidence)
