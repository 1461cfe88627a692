"""A Monitor's own code, traced into three ONNX graphs: before the model, the model, and after it.

Traced apart, the model sees plain sizes instead of the arithmetic that gave them, and can be quantised alone.
"""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import onnx
import torch
from torch import Tensor, nn

from oddlens.adapters import Output
from oddlens.adapters.base import evaluating
from oddlens.deploy.substitutes import PoolingAtAnySize, resizing_in_float64
from oddlens.errors import ModelError, OddlensError, first_line
from oddlens.evidence import Evidence
from oddlens.monitor import Monitor
from oddlens.runtime import ExportRecord

Named = dict[str, Tensor]
OPSET = 20
# They enter the trace as inputs, so that they can be set after quantising.
LIMITS = ("threshold", "scene_limit", "detail_floor")
_DETECTION = ("boxes", "labels", "scores")


def trace(monitor: Monitor, record: ExportRecord, frames: Tensor) -> list[onnx.ModelProto]:
    """`frames` are two pictures. A detector's graphs take one frame at a time, and give a row for each box."""
    boxes, fixed = monitor.task == "boxes", monitor.preprocess.size is not None
    image = {"image": frames[:1] if boxes else frames}
    batch = () if boxes else (0,)
    free = (*batch, *(() if fixed else (2, 3)))

    def before(given: Named) -> Named:
        return {"inputs": monitor.preprocess(given["image"])}

    def model(given: Named) -> Named:
        with PoolingAtAnySize():
            return _flattened(monitor.adapter(given["inputs"]))

    def after(given: Named) -> Named:
        return _answers(monitor, record, given)

    with torch.no_grad(), evaluating(monitor.model), resizing_in_float64(monitor.model):
        inputs = before(image)
        evidence = model(inputs)
        if boxes:  # the example may hold no box
            evidence = {name: value.new_ones(5, *value.shape[1:]) for name, value in evidence.items()}
        limits = {name: torch.zeros(()) for name in LIMITS if monitor.decision}
        axes = {"image": (*batch, 1, 2), "inputs": free}
        axes |= {name: free if value.ndim == 4 else (0,) for name, value in evidence.items()}
        graphs = [
            _graph(before, image, axes, nn.Identity()),
            _graph(model, inputs, axes, monitor.model, legacy=boxes),
            _graph(after, image | inputs | evidence | limits, axes, nn.ModuleList(monitor.scores.values()).cpu()),
        ]
    for node in (node for graph in graphs for node in graph.graph.node if node.op_type == "Resize"):
        settings = {attribute.name: attribute for attribute in node.attribute}
        # At the border torch drops the filter's outer taps, where ONNX by default repeats the last pixel.
        if "antialias" in settings and settings["antialias"].i:
            if "exclude_outside" in settings:
                node.attribute.remove(settings["exclude_outside"])
            node.attribute.append(onnx.helper.make_attribute("exclude_outside", 1))
    return graphs


def _flattened(output: Output) -> Named:
    named = {f"evidence.{place}": tensor for place, tensor in enumerate(output.evidence.tensors)}
    named["answer"] = output.logits
    return named | ({f"found.{key}": output.boxes[0][key] for key in _DETECTION} if output.boxes else {})


def _answers(monitor: Monitor, record: ExportRecord, given: Named) -> Named:
    features, logits, *layers = (tensor for name, tensor in given.items() if name.startswith("evidence."))
    found = [{key: given[f"found.{key}"] for key in _DETECTION}] if monitor.task == "boxes" else None
    output = Output(Evidence(features, logits, tuple(layers)), given["answer"], found)
    result = monitor.read(given["inputs"], output, (given["image"].shape[1], given["image"].shape[2]))
    named = {output: result.scores[name] for name, output in record.score_outputs.items()}
    watched, classes = result.watched, result.prediction
    if found:
        named, watched = {name: score[0] for name, score in named.items()}, watched[0]
        named |= {"boxes": classes[0]["boxes"], "confidence": classes[0]["scores"]}
        classes = classes[0]["labels"]
    if classes is not None:
        named["classes"] = classes.int()
    if monitor.decision:
        decision = monitor.decision.model_copy(update={name: given[name] for name in LIMITS})
        named["mask"] = watched > decision.threshold
        named["alarm"], named["unfamiliar"] = decision.judge(result.signs)
    return named | result.signs._asdict() | ({} if monitor.region is None else {"watched": watched})


class _Stage(nn.Module):
    def __init__(self, work: Callable[[Named], Named], names: list[str], weights: nn.Module) -> None:
        super().__init__()
        self.work, self.names, self.weights = work, names, weights
        self.training = False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # Copies, because two outputs that are one tensor would get one name.
        return tuple(value.clone() for value in self.work(dict(zip(self.names, tensors, strict=True))).values())


def _graph(
    work: Callable[[Named], Named],
    examples: Named,
    axes: Mapping[str, tuple[int, ...]],
    weights: nn.Module,
    legacy: bool = False,
) -> onnx.ModelProto:
    """Only the `legacy` exporter follows a detector's loops over a changing number of boxes."""
    stage, results = _Stage(work, list(examples), weights), list(work(examples))
    # Equal examples that are one tensor would be traced as one input.
    tensors = tuple(value.clone() for value in examples.values())
    with quietly("trace the monitor for ONNX"):
        if legacy:
            file = io.BytesIO()
            named = {name: {axis: f"{name}_{axis}" for axis in axes[name]} for name in (*examples, *results)}
            torch.onnx.export(
                stage,
                tensors,
                file,  # type: ignore[arg-type]
                input_names=list(examples),
                output_names=results,
                opset_version=OPSET,
                dynamic_axes=named,
                dynamo=False,
            )
            return onnx.load_from_string(file.getvalue())
        shapes = tuple(dict.fromkeys(axes.get(name, ()), torch.export.Dim.AUTO) or None for name in examples)
        program = torch.export.export(stage, tensors, dynamic_shapes=(shapes,), strict=False)
        exported = torch.onnx.export(
            program, input_names=list(examples), output_names=results, opset_version=OPSET, verbose=False
        )
        assert exported is not None
        return exported.model_proto


@contextmanager
def quietly(job: str) -> Iterator[None]:
    """The exporters print pages about their own workings. A failure becomes one line, and keeps its cause."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    except OddlensError:
        raise
    except Exception as error:
        raise ModelError(
            f"Cannot {job} ({first_line(error.__cause__ or error)[:200]}): "
            "fit the monitor with a fixed --size, or remove branches on data from the model."
        ) from error
    finally:
        logging.disable(level)
