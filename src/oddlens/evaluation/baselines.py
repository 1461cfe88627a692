"""Methods that run a model more than once. They are measured beside a monitor, on the same pictures."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.dropout import _DropoutNd

from oddlens.adapters.base import evaluating, placement
from oddlens.batches import batch_pixels
from oddlens.errors import InputError, ModelError
from oddlens.evidence import Evidence
from oddlens.models.spec import load_model, published_name
from oddlens.monitor import Monitor
from oddlens.scores import MSP
from oddlens.scores.logits import entropy


class Answer(NamedTuple):
    """Scores `[B,...]` by name, and for a method that also predicts, log-probabilities `[B,C,...]` on the same grid."""

    scores: dict[str, Tensor]
    log_probabilities: Tensor | None = None


class Baseline:
    """Takes uint8 pictures `[B,H,W,3]`. `passes` counts its runs of a model for each, backward ones included."""

    name: str
    passes: int

    def __call__(self, pictures: Tensor) -> Answer:
        raise NotImplementedError


def _checked(monitor: Monitor, method: str) -> Monitor:
    if not isinstance(monitor, Monitor):
        raise InputError(f"{method} needs the torch model, which an export lacks: give the monitor file instead.")
    if monitor.task == "boxes":
        raise InputError(f"{method} has no meaning for boxes, which change with every pass: leave it out.")
    return monitor


def _inputs(monitor: Monitor, pictures: Tensor) -> Tensor:
    return monitor.preprocess(pictures.to(monitor.device)).to(*placement(monitor.model))


def _log_probabilities(monitor: Monitor, inputs: Tensor) -> Tensor:
    return MSP().logits_of(monitor.adapter.run(inputs).evidence).float().log_softmax(1)


def _pooled(name: str, draws: Iterable[Tensor]) -> Answer:
    """Predictive entropy and mutual information, from log-probabilities `[draws,B,C,...]` in any number of parts."""
    total = entropies = torch.zeros(())
    count = 0
    for part in draws:
        if count and part.shape[1:] != total.shape:
            raise ModelError(
                f"The members give logits of shapes {tuple(total.shape[1:])} and {tuple(part.shape[2:])}: "
                "use models with the same classes and input size."
            )
        total = total + part.exp().sum(0)
        entropies = entropies + entropy(part.flatten(0, 1)).unflatten(0, part.shape[:2]).sum(0)
        count += len(part)
    mean = (total / count).clamp_min(1e-30).log()
    predictive = entropy(mean)
    return Answer({f"{name}-entropy": predictive, f"{name}-mutual-information": predictive - entropies / count}, mean)


class Ensemble(Baseline):
    """A deep ensemble (Lakshminarayanan et al., 2017) of the monitors' models. The monitors need not be fitted."""

    name = "ensemble"

    def __init__(self, members: Sequence[Monitor]) -> None:
        if len(members) < 2:
            raise InputError("An ensemble needs two or more models: give more members.")
        if len({member.class_names for member in members} - {()}) > 1:
            raise InputError("The ensemble's members have different classes: train them on the same ones.")
        self.members = [_checked(member, "An ensemble") for member in members]
        self.passes = len(members)

    @classmethod
    def around(cls, monitor: Monitor, specs: Iterable[str]) -> Self:
        """The monitor's model and those that `specs` name. One that brings no preprocessing takes the monitor's."""
        members = [_checked(monitor, "An ensemble")]
        for spec in specs:
            loaded = load_model(spec)
            own = loaded.preprocess.model_fields_set or published_name(spec)
            preprocess = loaded.preprocess if own else monitor.preprocess
            members.append(
                Monitor(loaded.model.to(monitor.device), preprocess=preprocess, class_names=loaded.class_names)
            )
        return cls(members)

    def __call__(self, pictures: Tensor) -> Answer:
        return _pooled(self.name, self._draws(pictures))

    def _draws(self, pictures: Tensor) -> Iterator[Tensor]:
        for member in self.members:
            with evaluating(member.model):
                draw = _log_probabilities(member, _inputs(member, pictures))
            yield draw[None].to(self.members[0].device)


class MCDropout(Baseline):
    """The model's own dropout layers, left on (Gal and Ghahramani, 2016).

    Every picture meets the same masks, so that its score depends neither on batching nor on the other pictures.
    """

    def __init__(self, monitor: Monitor, passes: int = 20) -> None:
        self.monitor, self.passes, self.name = _checked(monitor, "MC dropout"), passes, f"mc-dropout-{passes}"
        self.layers: list[nn.Module] = [m for m in monitor.model.modules() if isinstance(m, _DropoutNd) and m.p > 0]
        if passes < 2:
            raise InputError(f"MC dropout needs two or more passes, not {passes}: try 20.")
        if not self.layers:
            raise ModelError(f"{type(monitor.model).__name__} has no dropout layer: leave MC dropout out.")

    def __call__(self, pictures: Tensor) -> Answer:
        device = self.monitor.device
        answers = []
        with evaluating(self.monitor.model), torch.random.fork_rng([device] if device.type == "cuda" else []):
            try:
                self._switch(True)
                for inputs in _inputs(self.monitor, pictures).split(1):
                    torch.manual_seed(0)
                    answers.append(_pooled(self.name, self._draws(inputs)))
            finally:
                self._switch(False)
        scores = {name: torch.cat([answer.scores[name] for answer in answers]) for name in answers[0].scores}
        return Answer(scores, torch.cat([a.log_probabilities for a in answers if a.log_probabilities is not None]))

    def _switch(self, on: bool) -> None:
        for layer in self.layers:
            layer.training = on

    def _draws(self, inputs: Tensor) -> Iterator[Tensor]:
        at_once = max(1, batch_pixels(inputs.device) // inputs[0, 0].numel())
        for done in range(0, self.passes, at_once):
            copies = torch.cat([inputs] * min(at_once, self.passes - done))
            yield _log_probabilities(self.monitor, copies)[:, None]


class ODIN(Baseline):
    """MSP at a high temperature, after a step that makes the model surer (Liang et al., 2018).

    `step` is in the units of the model's normalised input.
    """

    name = "odin"
    passes = 3

    def __init__(self, monitor: Monitor, temperature: float = 1000.0, step: float = 0.0014) -> None:
        self.monitor, self.temperature, self.step = _checked(monitor, "ODIN"), temperature, step

    def __call__(self, pictures: Tensor) -> Answer:
        inputs = _inputs(self.monitor, pictures).requires_grad_()
        with evaluating(self.monitor.model):
            with torch.enable_grad():
                logits = self._softened(inputs)
                if not logits.requires_grad:
                    raise ModelError("ODIN needs the gradient of the input, which this model blocks: leave ODIN out.")
                loss = F.cross_entropy(logits, logits.max(1).indices, reduction="sum")
                (gradient,) = torch.autograd.grad(loss, inputs)
            logits = self._softened(inputs.detach() - self.step * gradient.sign())
        return Answer({self.name: MSP()(Evidence(logits, logits))})

    def _softened(self, inputs: Tensor) -> Tensor:
        return MSP().logits_of(self.monitor.adapter.run(inputs).evidence).float() / self.temperature
