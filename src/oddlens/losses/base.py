"""What every loss shares: one signature for images, boxes and pixels, and state that starts from the model."""

from typing import Any

import torch
from torch import Tensor, nn

from oddlens.errors import InputError
from oddlens.evidence import UNKNOWN, VOID, Evidence


def mean_of(values: Tensor, chosen: Tensor) -> Tensor:
    """The mean where `chosen` is set, and 0 with a gradient when it is set nowhere."""
    return values.where(chosen, 0).sum() / chosen.sum().clamp_min(1)


class Loss(nn.Module):
    """`loss(evidence, labels)`, with labels `[N,...]` that are class numbers, `UNKNOWN` for outliers, or `VOID`.

    A loss with state (margins, centres) takes it from its first batch, unless `fit` gave it more data before.
    A subclass writes `of_rows`, and `start` if it has state.
    """

    started: Tensor
    needs_outliers = False

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("started", torch.tensor(False))
        self.register_load_state_dict_pre_hook(_take_saved_shapes)

    def start(self, rows: Evidence, labels: Tensor) -> None:
        """Set the state from the starting model's float32 rows."""

    def of_rows(self, rows: Evidence, labels: Tensor) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def fit(self, evidence: Evidence, labels: Tensor) -> None:
        with torch.autocast(labels.device.type, enabled=False):
            self.start(*_rows(evidence.map(Tensor.detach), labels))
        self.started.fill_(True)
        self.to(labels.device)

    def forward(self, evidence: Evidence, labels: Tensor) -> Tensor:
        if not self.started:
            self.fit(evidence, labels)
        rows, labels = _rows(evidence, labels)
        if not len(rows):
            return rows.logits.sum()  # zero, with a gradient
        with torch.autocast(labels.device.type, enabled=False):
            return self.of_rows(rows, labels)


def _rows(evidence: Evidence, labels: Tensor) -> tuple[Evidence, Tensor]:
    expected = (len(evidence), *evidence.logits.shape[2:])
    if labels.shape != expected:
        raise InputError(f"Labels {tuple(labels.shape)} do not match the evidence: give labels of shape {expected}.")
    classes = evidence.logits.shape[1]
    if len(strays := labels[(labels < UNKNOWN) | (labels >= classes)]):
        raise InputError(
            f"Label {int(strays[0])} is none of the model's {classes} classes: "
            "number them from 0, and use oddlens.losses.VOID to ignore a row or UNKNOWN for an outlier."
        )
    labelled = labels.flatten() != VOID
    return evidence.rows()[labelled].map(Tensor.float), labels.flatten()[labelled].long()


def _take_saved_shapes(loss: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Buffers get their shapes from the first batch, so a new loss has to take them from the saved one."""
    for name, buffer in loss.named_buffers(remove_duplicate=False):
        if prefix + name in state:
            buffer.resize_(state[prefix + name].shape)
