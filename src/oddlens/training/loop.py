"""The one training loop: mixed precision, several processes, atomic checkpoints and exact resume."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs

from oddlens.distributed import gather, rank
from oddlens.errors import InputError, ModelError
from oddlens.files import atomic_file, read_header, read_tensors, refuse_existing, write_tensors
from oddlens.models.checkpoint import load_own_state, own_state, save_checkpoint
from oddlens.progress import say, track
from oddlens.training.job import Job
from oddlens.training.schema import MODEL_FILE, Optimizer, Recipe
from oddlens.training.sharing import share_batch

STATE_FILE = "resume.safetensors"
METRICS_FILE = "metrics.json"
_STATE_KIND = "training state"


def _identity(recipe: Recipe) -> dict[str, Any]:
    """The keys that decide the result. The others may change between a kill and its resume."""
    return recipe.model_dump(mode="json", exclude={"out", "cache", "save_every"})


def will_resume(recipe: Recipe, overwrite: bool) -> bool:
    """Whether `out` holds this recipe's unfinished run. Refuses, before any work, to write over another."""
    if recipe.out.is_file():
        raise InputError(f"{recipe.out} is a file: set `out` to a folder.")
    if overwrite:
        return False
    state = recipe.out / STATE_FILE
    if not state.exists():
        refuse_existing(recipe.out / MODEL_FILE, overwrite)
        return False
    saved = read_header(state, _STATE_KIND).get("recipe", {})
    if changed := [key for key, value in _identity(recipe).items() if saved.get(key) != value]:
        raise InputError(
            f"{recipe.out} holds an unfinished run with another `{changed[0]}`: "
            "restore that setting to resume it, choose another `out`, or pass --overwrite."
        )
    return True


def learning_rate(settings: Optimizer, step: int, steps: int, steps_per_epoch: float) -> float:
    """A linear warm-up, times a cosine, or times a tenth every `decay_every` epochs."""
    if settings.decay_every is None:
        decay = (1 + math.cos(math.pi * step / steps)) / 2
    else:
        decay = 0.1 ** (step // (steps_per_epoch * settings.decay_every))
    return settings.learning_rate * decay * min(1, (step + 1) / max(1, settings.warm_up * steps))


def _optimizer(job: Job) -> torch.optim.Optimizer:
    settings = job.recipe.optimizer
    trained = [parameter for parameter in job.parameters() if parameter.requires_grad]
    if settings.kind == "adamw":
        return torch.optim.AdamW(trained, betas=(settings.momentum, 0.999), weight_decay=settings.weight_decay)
    return torch.optim.SGD(
        trained, momentum=settings.momentum, nesterov=settings.nesterov, weight_decay=settings.weight_decay
    )


def _save_state(path: Path, job: Job, optimizer: torch.optim.Optimizer, losses: list[float]) -> None:
    tensors = {f"job/{name}": tensor for name, tensor in own_state(job).items()}
    for number, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"{number}/{name}": tensor for name, tensor in moments.items()}
    write_tensors(path, _STATE_KIND, {"recipe": _identity(job.recipe)}, tensors | {"run/losses": torch.tensor(losses)})


def _load_state(path: Path, job: Job, optimizer: torch.optim.Optimizer) -> list[float]:
    groups: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in read_tensors(path, _STATE_KIND)[1].items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    load_own_state(job, groups.pop("job"))
    losses = groups.pop("run")["losses"].tolist()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {int(key): value for key, value in groups.items()}})
    return losses


def run(job: Job, resume: bool) -> dict[str, float]:
    """Train, then write the model and its metrics into the recipe's `out`."""
    recipe, state = job.recipe, job.recipe.out / STATE_FILE
    steps_per_epoch = job.examples / recipe.batch_size
    steps = recipe.steps or math.ceil((recipe.epochs or 1) * steps_per_epoch)
    optimizer = _optimizer(job)
    losses = _load_state(state, job, optimizer) if resume else []
    if resume:
        say(f"Resuming at step {len(losses)} of {steps}.")

    share_batch(job)
    accelerator = Accelerator(
        cpu=job.device.type == "cpu",
        device_placement=False,
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
    )
    shared_job = accelerator.prepare_model(job.train())
    report_every = math.ceil(steps / 10)
    for step in track(range(len(losses), steps), "Training", steps - len(losses)):
        # The CPU generator keeps 32 bits of a seed, so runs lie far apart within them.
        torch.manual_seed((recipe.seed * 2_654_435_761 + step + 1) % 2**32)
        optimizer.param_groups[0]["lr"] = learning_rate(recipe.optimizer, step, steps, steps_per_epoch)
        optimizer.zero_grad()
        loss = shared_job(step)
        accelerator.backward(loss)
        losses.append(loss.item())
        if not math.isfinite(losses[-1]):
            raise ModelError(f"The loss became {losses[-1]} at step {step + 1}: lower optimizer.learning_rate.")
        optimizer.step()
        if len(losses) % report_every == 0:
            say(f"Step {len(losses)} of {steps}: loss {sum(losses[-report_every:]) / report_every:.4f}")
        if rank() == 0 and (len(losses) % recipe.save_every == 0 or len(losses) == steps):
            _save_state(state, job, optimizer, losses)

    with torch.no_grad():
        metrics = job.eval().measure() if recipe.data.test else {}
    metrics["loss"] = sum(losses[-report_every:]) / report_every
    if rank() == 0:
        with atomic_file(recipe.out / METRICS_FILE) as scratch:
            scratch.write_text(json.dumps({**metrics, "steps": steps, "recipe": _identity(recipe)}, indent=2))
        save_checkpoint(recipe.out / MODEL_FILE, job.checkpoint)
        state.unlink()
    gather(None)  # No process returns before the files exist.
    return metrics
