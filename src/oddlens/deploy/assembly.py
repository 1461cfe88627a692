"""Joining traced graphs into the one file that a robot runs."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from oddlens import __version__
from oddlens.deploy.tracing import LIMITS
from oddlens.errors import ModelError
from oddlens.runtime import ExportRecord

_MOST_BYTES = 2**31 - 1  # protobuf's limit


def assemble(stages: Sequence[onnx.ModelProto], record: ExportRecord) -> bytes:
    """Each stage's inputs are earlier stages' outputs of the same name. Only the last one's outputs are kept."""
    if sum(len(tensor.raw_data) for stage in stages for tensor in stage.graph.initializer) > _MOST_BYTES:
        raise ModelError("One ONNX file holds at most 2 GB of weights: export a smaller model.")
    graph = helper.make_graph([], "oddlens", [], [])
    for number, stage in enumerate(stages):
        prefix = f"stage{number}/"
        own = onnx.compose.add_prefix_graph(stage.graph, prefix)
        graph.node.extend(_identity(given.name, prefix + given.name) for given in stage.graph.input)
        graph.node.extend(own.node)
        graph.node.extend(_identity(prefix + made.name, made.name) for made in stage.graph.output)
        graph.initializer.extend(own.initializer)
    for node in graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the machine that exported
        node.doc_string = ""
    if record.decision:
        limits = record.decision.model_dump()
        graph.initializer.extend(numpy_helper.from_array(np.array(limits[name], np.float32), name) for name in LIMITS)
    batch: str | int = 1 if record.task == "boxes" else "batch"
    graph.input.append(helper.make_tensor_value_info("image", onnx.TensorProto.UINT8, [batch, "height", "width", 3]))
    for made in stages[-1].graph.output:
        kind = made.type.tensor_type
        shape = [batch, "height", "width"][: len(kind.shape.dim)]
        if record.task == "boxes" and made.name not in ("alarm", "unfamiliar", "peak", "scene", "detail"):
            shape = ["boxes", 4][: len(kind.shape.dim)]  # type: ignore[assignment]
        graph.output.append(helper.make_tensor_value_info(made.name, kind.elem_type, shape))
    versions = {opset.domain: opset for stage in stages for opset in stage.opset_import}
    model = helper.make_model(
        graph, opset_imports=versions.values(), ir_version=10, producer_name="oddlens", producer_version=__version__
    )
    helper.set_model_props(model, {"oddlens": record.model_dump_json()})
    return model.SerializeToString()


def _identity(source: str, target: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [source], [target])
