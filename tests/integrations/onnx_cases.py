"""ONNX's node tests, through the importer and the pass: `python -m tests.integrations.onnx_cases [NAME]`."""

import re
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
import tvm
from onnx.backend.test.case.node import collect_testcases
from tvm import relax

from tvm_tile.relax import DispatchTileKernels
from tvm_tile.relax.onnx import from_onnx


def run(mod, *arrays):
    main = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    result = main(*map(tvm.runtime.tensor, arrays))
    return [each.numpy() for each in ([result] if hasattr(result, "numpy") else result)]


def arrays_of(values):
    return [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values
    ]


def imported(case):
    """The module and its inputs. Cases pass axes and sizes as inputs, where a real model has constants."""
    model, inputs = onnx.ModelProto(), arrays_of(case.data_sets[0][0])
    model.CopyFrom(case.model)
    left = inputs[:1]
    for info, array in zip(model.graph.input[1:], inputs[1:], strict=True):
        if re.search("ax[ei]s|shape|size|scales|roi|pads|start|end|step|split|repeats|depth|^k$", info.name):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
        else:
            left.append(array)
    return from_onnx(model), left


def outcome(case, dispatch=True):
    """Whether the case is "right", "refused" with an error, or "wrong", and why."""
    try:
        mod, inputs = imported(case)
        results = run(DispatchTileKernels()(mod) if dispatch else mod, *inputs)
    except Exception as error:
        return "refused", f"{type(error).__name__}: {error}"
    for result, expected in zip(results, arrays_of(case.data_sets[0][1]), strict=True):
        if (result.shape, result.dtype) != (expected.shape, expected.dtype):
            return "wrong", f"{result.dtype}{result.shape}, not {expected.dtype}{expected.shape}"
        tolerance = {"float16": 4e-3, "bfloat16": 3e-2}.get(str(result.dtype), 1e-4)
        if not np.allclose(
            result.astype(float), expected.astype(float), tolerance, tolerance, equal_nan=True
        ):
            return "wrong", f"{result.ravel()[:6]}, not {expected.ravel()[:6]}"
    return "right", ""


def cases(pattern):
    with warnings.catch_warnings(action="ignore"):
        return [
            each
            for each in collect_testcases()
            if re.search(pattern, each.name) and "expanded" not in each.name
        ]


if __name__ == "__main__":
    counts = Counter()
    for case in cases("".join(sys.argv[1:])):
        kind, reason = outcome(case)
        counts[kind] += 1
        print(kind, case.name, reason.splitlines()[0][:160] if reason else "", flush=True)
    print(dict(counts))
    sys.exit(counts["wrong"] > 0)
