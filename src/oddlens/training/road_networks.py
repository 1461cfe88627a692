"""Training the road monitor's four small networks, on a CPU, from views that are already computed."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oddlens.errors import InputError
from oddlens.evidence import UNKNOWN
from oddlens.models.engines import fastest_engine
from oddlens.progress import track
from oddlens.refine import Context, Matting
from oddlens.refine.matting import ZOOM
from oddlens.training.road_lessons import Lesson, matting_maps, small_solids
from oddlens.training.road_views import View

_LEARNING_RATE = 4e-3
_ROWS = 1024
_CONTEXT_CROP, _MATTING_CROP = (12, 20), 12


def _minimise(loss: Callable[[], Tensor], parameters: Iterable[nn.Parameter], steps: int, job: str) -> None:
    """The result is rounded to half precision, which halves the saved file."""
    parameters = list(parameters)
    optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, weight_decay=0.05, fused=True)
    dtype = fastest_engine(torch.device("cpu"))
    for step in track(range(steps), job):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(10 * (step + 1) / steps, 1 - step / steps)
        with torch.enable_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            value = loss()
        optimizer.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
    for parameter in parameters:
        parameter.data = parameter.data.half().float().contiguous()


def _log_loss(odds: Tensor, targets: Tensor) -> Tensor:
    return (targets[:, :1] * F.softplus(-odds.float()) + targets[:, 1:] * F.softplus(odds.float())).mean()


def _as_map(rows: Tensor) -> Tensor:
    return rows.float().T[None, :, :, None]


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))


def _below(limit: int) -> int:
    return int(torch.randint(limit, ()))


def train_head(head: nn.Module, streets: Sequence[View], classes: int, steps: int) -> None:
    """Cross-entropy against each cell's shares of the classes."""
    rows = torch.cat([view.features.flatten(1).T for view in streets])
    shares = torch.cat(
        [view.share(view.labels == torch.arange(classes)[:, None, None]).flatten(1).T for view in streets]
    )

    def loss() -> Tensor:
        chosen = torch.randint(len(rows), (_ROWS // 2,))
        return F.cross_entropy(head(_as_map(rows[chosen])).float(), _as_map(shares[chosen]))

    _minimise(loss, head.parameters(), steps, "Training the head")


def train_probe(context: Context, scenes: Sequence[View], steps: int) -> None:
    """Small solids against all that is normal. Large ones are left out: their skins would not carry over to life."""
    rows = torch.cat([view.features.flatten(1).T for view in scenes])
    targets = torch.cat(
        [view.share(torch.stack([small_solids(view), view.labels >= 0])).flatten(1).T for view in scenes]
    )
    # Cells that touch a solid are drawn more often, and weigh that much less.
    touching = (targets[:, 0] > 0).nonzero()[:, 0]
    if not len(touching):
        raise InputError("No practice scene holds a small solid: raise `scenes`, or give frames that show road.")
    targets[touching] /= 1 + len(rows) / len(touching) / 8
    targets[:, 0] *= 6

    def loss() -> Tensor:
        chosen = torch.cat([torch.randint(len(rows), (_ROWS,)), touching[torch.randint(len(touching), (_ROWS // 8,))]])
        return _log_loss(context.probe(_as_map(rows[chosen])), _as_map(targets[chosen]))

    _minimise(loss, context.probe.parameters(), steps, "Training the probe")


def train_context(context: Context, lessons: Sequence[Lesson], steps: int) -> None:
    height, width = _CONTEXT_CROP
    maps = [torch.cat([lesson.cues, lesson.targets.half()]) for lesson in lessons]
    maps = [each for each in maps if each.shape[1] >= height and each.shape[2] >= width]

    def crop() -> Tensor:
        each = maps[_below(len(maps))]
        return each.narrow(1, _below(each.shape[1] - height + 1), height).narrow(
            2, _below(each.shape[2] - width + 1), width
        )

    def loss() -> Tensor:
        batch = torch.stack([crop().float() for _ in range(24)]).contiguous(memory_format=torch.channels_last)
        # Each cue is shifted at random, so that the network leans on none of their exact levels.
        cues = batch[:, :-2] + 0.15 * torch.randn(len(batch), batch.shape[1] - 2, 1, 1)
        return _log_loss(context.network(cues), batch[:, -2:])

    parameters = (each for name, each in context.named_parameters() if not name.startswith("probe."))
    _minimise(loss, parameters, steps, "Training the context network")


def train_matting(matting: Matting, context: Context, lessons: Sequence[Lesson], steps: int) -> None:
    side = _MATTING_CROP
    lessons = [lesson for lesson in lessons if min(lesson.cues.shape[1:]) >= side]
    maps = [matting_maps(lesson, context) for lesson in lessons]
    # Crops hold a solid's edge. A small solid has few cells, so each of them is drawn more often.
    solids = [lesson.view.share(lesson.view.labels == UNKNOWN) for lesson in lessons]
    edges = [(solid > 0.02) & (solid < 0.9) for solid in solids]
    places = torch.cat([F.pad(edge.nonzero(), (1, 0), value=number) for number, edge in enumerate(edges)])
    chances = torch.cat([_rarity(solid[None], 0.01)[0][edge] for solid, edge in zip(solids, edges, strict=True)])

    def crop(number: int, row: int, column: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        cells, pixels = maps[number]
        for axis, place in ((1, row), (2, column)):
            start = min(max(0, place - 2 - _below(side - 4)), cells.shape[axis] - side)
            cells, pixels = cells.narrow(axis, start, side), pixels.narrow(axis, ZOOM * start, ZOOM * side)
        # Real things are scored less sharply than solids, so the map leans on the fixed rule more than it will.
        odds = context.fuse(cells[:1], cells[1:2], cells[2:3], _uniform(0, 0.7), _uniform(-6, 0))
        colours = pixels[torch.randperm(3)] / 255
        return odds, cells[3:], 1 - colours if _uniform(0, 1) < 0.2 else colours, pixels[3:] / 255

    def loss() -> Tensor:
        crops = [crop(*place) for place in places[chances.multinomial(8, replacement=True)].tolist()]
        odds, hints, guide, targets = (
            torch.stack(each).contiguous(memory_format=torch.channels_last) for each in zip(*crops, strict=True)
        )
        solid = F.avg_pool2d(targets[:, :1], ZOOM)
        weights = torch.where(F.max_pool2d(solid, 5, 1, 2) > 0.02, _rarity(solid, 0.05) / 2, 0.25)
        targets = targets * F.interpolate(weights, scale_factor=ZOOM)
        belongs, draft = matting.belonging(odds, hints, guide)
        return _log_loss(belongs, targets) + 0.3 * _log_loss(draft, F.avg_pool2d(targets, 4))

    _minimise(loss, matting.parameters(), steps, "Training the matting network")


def _rarity(solid: Tensor, floor: float) -> Tensor:
    return (F.avg_pool2d(solid, 5, 1, 2, count_include_pad=False) + floor).rsqrt()
