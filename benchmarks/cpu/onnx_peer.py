"""ONNX Runtime as a peer: a model of one node."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Arrays = Mapping[str, NDArray[Any]]


def one_node(
    op: str, inputs: Arrays, weights: Arrays | None = None, threads: int | None = None, **attributes: Any
) -> Callable[[], Any]:
    """A call of `op` on float32 `inputs` and then `weights`, constants that the runtime may pack."""
    weights = weights or {}
    graph = helper.make_graph(
        [helper.make_node(op, [*inputs, *weights], ["out"], **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
            for name, each in inputs.items()
        ],
        [helper.make_tensor_value_info("out", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(each, name) for name, each in weights.items()],
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or int(os.environ["OMP_NUM_THREADS"])
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    feeds = {name: np.ascontiguousarray(each) for name, each in inputs.items()}
    return lambda: session.run(None, feeds)[0]


def quantized_matmul(
    x: NDArray[Any], values: NDArray[Any], scales: NDArray[Any], bits: int, group: int, precision: str
) -> Callable[[], Any]:
    """`MatMulNBits` on signed `values` of shape (K, N)."""
    depth, columns = values.shape
    fields = (values.T.astype(np.int16) + 2 ** (bits - 1)).astype(np.uint8).reshape(columns, -1, group)
    packed = fields if bits == 8 else fields[..., ::2] | fields[..., 1::2] << 4
    return one_node(
        "MatMulNBits",
        {"x": x},
        {"packed": packed, "scales": scales.T.copy()},
        domain="com.microsoft",
        K=depth,
        N=columns,
        bits=bits,
        block_size=group,
        accuracy_level=4 if precision == "int8" else 1,
    )
