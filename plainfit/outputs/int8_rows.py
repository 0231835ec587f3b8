"""Quantise a transformer's matrix products, with a scale for each token.

Its activations have outliers that no fixed range suits. ONNX's own dynamic quantisation takes one scale for the
whole batch, which would make an image's answer depend on the others.
"""

from pathlib import Path
from typing import Any

import numpy as np

from plainfit.errors import optional_import
from plainfit.models.onnx_model import PACKAGES

WEIGHT_LEVELS = 63  # without VNNI, full 8-bit weights overflow the processor's 16-bit sums
CONSTANTS = {
    "int8_last_axis": np.array([-1]),
    "int8_step": np.array(1 / 127, np.float32),
    "int8_zero": np.array(128, np.uint8),
    "int8_least": np.array(1e-12, np.float32),
}


def product(onnx: Any, node: Any, weight: np.ndarray) -> tuple[list, dict[str, np.ndarray]]:
    """The nodes and constants that take the place of one MatMul."""
    (rows, _), (result,) = node.input, node.output
    nodes: list = []

    def add(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(onnx.helper.make_node(kind, inputs, [f"{result}_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    column_scales = np.maximum(np.abs(weight).max(0), 1e-12) / WEIGHT_LEVELS
    constants = {
        f"{result}_weight": np.rint(weight / column_scales).astype(np.int8),
        f"{result}_scales": column_scales * CONSTANTS["int8_step"],
    }
    row_scales = add("Add", add("ReduceMax", add("Abs", rows), "int8_last_axis"), "int8_least")
    whole_numbers = add("QuantizeLinear", add("Div", rows, row_scales), "int8_step", "int8_zero")
    sums = add("Cast", add("MatMulInteger", whole_numbers, f"{result}_weight", "int8_zero"), to=onnx.TensorProto.FLOAT)
    add("Mul", add("Mul", sums, f"{result}_scales"), row_scales)
    nodes[-1].output[0] = result
    return nodes, constants


def quantise(float_path: Path, path: Path) -> None:
    onnx = optional_import("onnx", PACKAGES)
    model = onnx.load(float_path)
    graph, nodes, constants = model.graph, [], dict(CONSTANTS)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights and len(weights[node.input[1]].dims) == 2:
            own_nodes, own_constants = product(onnx, node, onnx.numpy_helper.to_array(weights[node.input[1]]))
            nodes += own_nodes
            constants |= own_constants
        else:
            nodes.append(node)
    used = {name for node in nodes for name in node.input}
    tensors = [*weights.values(), *(onnx.numpy_helper.from_array(values, name) for name, values in constants.items())]
    tensors = [tensor for tensor in tensors if tensor.name in used]
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors))
    onnx.save(model, path)
