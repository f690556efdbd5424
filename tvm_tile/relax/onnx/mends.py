"""What is done to a node before TVM's converter sees it. Each function changes the node, or refuses it."""

from collections.abc import Callable

import numpy as np

from tvm_tile import ir

from .. import sizes
from .node import Node


def _refuse_if(condition: object, what: str) -> None:
    if condition:
        raise NotImplementedError(f"TVM gives wrong results for {what}")


def _window(node: Node) -> None:
    """Spell out the padding. TVM's `auto_pad` forgets dilations, and rounds SAME_LOWER's length down."""
    attributes, lengths = node.attributes, list(map(ir.constant, node.shape(0)[2:]))
    ones = [1] * len(lengths)
    _refuse_if(
        attributes.get("count_include_pad")
        and attributes.get("ceil_mode")
        and attributes.get("dilations", ones) != ones,
        "count_include_pad with ceil_mode and dilations",
    )
    mode = attributes.pop("auto_pad", b"NOTSET")
    if mode == b"NOTSET":
        return
    attributes.pop("ceil_mode", None)
    kernel = attributes.get("kernel_shape") or list(map(int, node.shape(1)[2:]))
    axes = zip(
        lengths, kernel, attributes.get("strides", ones), attributes.get("dilations", ones), strict=True
    )
    totals = []
    for length, width, stride, dilation in axes:
        _refuse_if(
            length is None and stride > 1 and mode != b"VALID", "auto_pad with a stride, on a symbolic size"
        )
        last = ((length or 1) - 1) % stride + 1
        totals.append(0 if mode == b"VALID" else max((width - 1) * dilation + 1 - last, 0))
    less, more = [each // 2 for each in totals], [each - each // 2 for each in totals]
    attributes["pads"] = more + less if mode == b"SAME_LOWER" else less + more


def _resize(node: Node) -> None:
    """TVM steps by the ratio of the sizes where ONNX steps by the scale, and skips the first two axes."""
    _refuse_if(node.opset < 11 or "axes" in node.attributes, "Resize with axes, or before opset 11")
    node.inputs = [None if isinstance(x, np.ndarray) and not x.size else x for x in node.inputs]
    shape, new = node.shape(0), node.sizes(3, "sizes")
    if new is not None:
        _refuse_if(not all(map(sizes.equal, shape[:2], new[:2])), "resizing a batch or channels")
        if all(ir.constant(each) is not None for each in new[2:]):
            node.inputs[3] = np.array([ir.constant(each) or 1 for each in new])
            return
        scales = [ir.constant(sizes.quotient([a], [b])) for a, b in zip(new, shape, strict=True)]
        is_whole = all(
            k is not None and sizes.equal(a, b * k) for a, b, k in zip(new, shape, scales, strict=True)
        )
        _refuse_if(not is_whole, "symbolic sizes that are no multiples of the old ones")
        node.inputs[2:] = [np.array(scales, "float32")]
    if not isinstance(node.inputs[2], np.ndarray):
        raise NotImplementedError("its scales must be constant")
    _refuse_if(np.any(node.inputs[2][:2] != 1), "resizing a batch or channels")
    for size, scale in zip(shape, node.inputs[2].tolist(), strict=True):
        _refuse_if(
            (ir.constant(size) or 1) * scale % 1, f"the scale {scale}, which gives {size} no whole size"
        )


def _pad(node: Node) -> None:
    is_constant = node.attributes.get("mode", b"constant") == b"constant"
    _refuse_if(not is_constant and min(node.integers(1, "pads") or [0]) < 0, "negative pads in this mode")


MENDS: dict[str, Callable[[Node], None]] = {
    **dict.fromkeys(("AveragePool", "Conv", "LpPool", "MaxPool"), _window),
    "BatchNormalization": lambda node: _refuse_if(
        node.wants(1) or node.attributes.get("training_mode"), "training mode"
    ),
    "BitShift": lambda node: _refuse_if(node.dtype(0).startswith("int"), "signed shifts"),
    "Pad": _pad,
    "Resize": _resize,
    "RoiAlign": lambda node: _refuse_if(node.attributes.get("mode") == b"max", "mode='max'"),
}
