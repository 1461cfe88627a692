"""Temperature scaling, global (Guo et al., 2017) and local (Ding et al., 2021). Both keep the predicted class."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oddlens import distributed
from oddlens.errors import InputError
from oddlens.evaluation.protocol import Data, make_protocol
from oddlens.evidence import VOID
from oddlens.monitor import Monitor
from oddlens.progress import track
from oddlens.watcher import stretch

# What is kept for the fit: a few evenly spread pictures, and of each map one crop.
_MOST_PICTURES = {"pixels": 64, "images": 10_000}
_CROP = 192
_LOCAL_STEPS = 300
_LOCAL_WIDTH = 16


class Temperature(nn.Module):
    """Divides logits `[B,C,...]` by one fitted number."""

    def __init__(self, value: float = 1.0) -> None:
        super().__init__()
        self.value = value

    def forward(self, logits: Tensor, colours: Tensor) -> Tensor:
        return logits / self.value


class LocalTemperature(nn.Module):
    """A small network on logits and colours gives each pixel its own temperature, starting from the global one."""

    def __init__(self, classes: int, start: float) -> None:
        super().__init__()
        self.start = start
        last = nn.Conv2d(_LOCAL_WIDTH, 1, 3, padding=2, dilation=2, bias=False)
        nn.init.zeros_(last.weight)
        self.net = nn.Sequential(nn.Conv2d(classes + 3, _LOCAL_WIDTH, 3, padding=2, dilation=2), nn.ReLU(), last)

    def forward(self, logits: Tensor, colours: Tensor) -> Tensor:
        logits = logits / self.start
        # Probabilities are bounded whatever the model, and the temperature stays within a factor of e squared.
        return logits / (2 * self.net(torch.cat([logits.softmax(1), colours], 1)).tanh()).exp()


def colours_on(grid: Tensor, pictures: Tensor) -> Tensor:
    """The pictures in 0..1, on the grid of logits `[B,C,h,w]`. Logits of whole images have no use for them."""
    if grid.ndim < 4:
        return grid[:, :0]
    return stretch(pictures.permute(0, 3, 1, 2), (grid.shape[2], grid.shape[3])).to(grid.device) / 255


def fit_temperatures(
    monitor: Monitor, data: Data, *, encoding: str | None = None, hold_out: Iterable[Any] = ()
) -> dict[str, nn.Module]:
    """`temperature`, and for a segmenter `local-temperature`, fitted on labelled data that training never saw."""
    if not isinstance(monitor, Monitor) or monitor.task == "boxes":
        raise InputError("Temperatures need the logits of a segmenter or classifier: give its monitor file.")
    kept = _read(monitor, data, encoding, hold_out)
    value = _best_temperature(kept)
    scalers: dict[str, nn.Module] = {"temperature": Temperature(value)}
    if monitor.task == "pixels":
        scalers["local-temperature"] = _fit_local(kept, value)
    # Every process fitted the same data. Rounding must not set them apart.
    return {name: scaler.to(monitor.device) for name, scaler in distributed.gather(scalers)[0].items()}


def _read(monitor: Monitor, data: Data, encoding: str | None, hold_out: Iterable[Any]) -> list[tuple[Tensor, ...]]:
    """The logits, colours and labels of each kept picture."""
    protocol = make_protocol(monitor, data, (), encoding, hold_out, ranking=False)
    split = protocol.sets[0]
    kept: list[tuple[Tensor, ...]] = []
    random = torch.Generator().manual_seed(0)
    split = split[:: -(-len(split) // _MOST_PICTURES[monitor.task])]
    for example in track(split, "Fitting temperatures", len(split)):
        pictures = torch.from_numpy(example.image)[None]
        result = monitor(pictures)
        if not protocol.has_classes_of(result) or result.logits is None:
            raise InputError(f"{split.name} is not labelled in the model's classes: fit temperatures on data that is.")
        logits, labels = result.logits.float().cpu(), torch.as_tensor(example.labels)[None].long().clamp_min(VOID)
        parts: tuple[Tensor, ...] = (logits, colours_on(logits, pictures), labels)
        if logits.ndim == 4:
            grid = (logits.shape[2], logits.shape[3])
            top, left = (int(torch.randint(max(1, side - _CROP + 1), (), generator=random)) for side in grid)
            parts = tuple(stretch(part, grid)[..., top : top + _CROP, left : left + _CROP].clone() for part in parts)
        if (parts[2] >= 0).any():
            kept.append(parts)
    if not kept:
        raise InputError(f"Nothing in {split.name} is of a known class: fit temperatures on other data.")
    return kept


def _best_temperature(kept: list[tuple[Tensor, ...]]) -> float:
    from scipy.optimize import minimize_scalar

    logits = torch.cat([logits.movedim(1, -1)[labels >= 0] for logits, _, labels in kept])
    labels = torch.cat([labels[labels >= 0] for *_, labels in kept])
    # The loss is convex in 1 / T.
    best = minimize_scalar(lambda scale: float(F.cross_entropy(logits * scale, labels)), bounds=(0.02, 20))
    return 1 / float(best.x)


def _fit_local(kept: list[tuple[Tensor, ...]], start: float) -> LocalTemperature:
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(0)
        scaler = LocalTemperature(kept[0][0].shape[1], start)
        optimizer = torch.optim.Adam(scaler.parameters(), 3e-3)
        steps = min(_LOCAL_STEPS, 10 * len(kept))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for place in torch.randint(len(kept), (steps,)).tolist():
            logits, colours, labels = kept[place]
            optimizer.zero_grad()
            F.cross_entropy(scaler(logits, colours), labels, ignore_index=VOID).backward()
            optimizer.step()
            schedule.step()
    return scaler.requires_grad_(False)
