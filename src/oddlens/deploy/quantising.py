"""The model's graph in 8 bits. Its last layer, the scores and the refinement stay in float32."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxscript import optimizer

from oddlens.errors import InputError

_PRODUCTS = ("Conv", "MatMul", "Gemm")
# Steps between convolutions, which would otherwise go back to float32 and return.
_PASSAGES = ("Relu", "Clip", "MaxPool", "Resize", "Concat", "Add")


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, inputs: Sequence[np.ndarray]) -> None:
        self.feeds = ({"inputs": each} for each in inputs)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def quantise(model: onnx.ModelProto, inputs: Sequence[np.ndarray]) -> onnx.ModelProto:
    """A convolutional model gets fixed ranges from normal `inputs`. A transformer finds its ranges on each run."""
    # A weight that is used twice is left untransposed by the exporter, and would not count as a weight.
    optimizer.fold_constants(model, should_fold=lambda node: node.op_type == "Transpose", output_size_limit=1 << 30)
    nodes = _feature_nodes(model.graph)
    sizes = {tensor.name: int(np.prod(tensor.dims)) for tensor in model.graph.initializer}
    weights: Counter[str] = Counter()
    for node in nodes:
        weights[node.op_type] += sizes.get(node.input[1], 0) if node.op_type in _PRODUCTS else 0
    # 7-bit weights cannot overflow the 16-bit sums of x86 processors that lack VNNI.
    settings = {"per_channel": True, "reduce_range": True}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        if weights["Conv"] < weights["MatMul"] + weights["Gemm"]:
            names = [node.name for node in nodes]
            others = [node.name for node in model.graph.node if node.name not in names]
            quantization.quantize_dynamic(model, path, ["MatMul"], nodes_to_exclude=others, **settings)
        elif inputs:
            quantization.quantize_static(
                model,
                path,
                _Reader(inputs),
                op_types_to_quantize=[*_PRODUCTS, *_PASSAGES],
                nodes_to_quantize=[node.name for node in nodes if node.op_type in (*_PRODUCTS, *_PASSAGES)],
                activation_type=quantization.QuantType.QUInt8,
                **settings,
            )
        else:
            raise InputError("--int8 takes the ranges of convolutions from normal frames: give some with --normal.")
        return onnx.load(path)


def _feature_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those that the features depend on."""
    needed, nodes = {"evidence.0"}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    return nodes
