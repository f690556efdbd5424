"""Take a matmul and a causal attention from TVMScript onto WMMA, run them, and compare with NumPy."""

# TVMScript's annotations are values, not types.
# mypy: disable-error-code="valid-type, untyped-decorator, no-untyped-def"

import inspect
import re
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm.script import tirx as T

from tvm_tile.lowering import schedule
from tvm_tile.runtime import Runner

Array = NDArray[Any]


def main(args: Namespace) -> int:
    @T.prim_func(s_tir=True)
    def matmul(
        A: T.Buffer((200, 136), "float16"),
        B: T.Buffer((136, 264), "float16"),
        C: T.Buffer((200, 264), "float16"),
    ):
        T.tt.matmul(A, B, C, engine="wmma")

    @T.prim_func(s_tir=True)
    def attention(
        Q: T.Buffer((1, 2, 200, 64), "float16"),
        K: T.Buffer((1, 2, 200, 64), "float16"),
        V: T.Buffer((1, 2, 200, 64), "float16"),
        Out: T.Buffer((1, 2, 200, 64), "float16"),
    ):
        T.tt.attention(Q, K, V, Out, causal=True, engine="wmma")

    runner = Runner("wmma", simulate=args.simulate)
    agree = [
        _show("Matmul", matmul, np.matmul, runner),
        _show("Causal attention", attention, _causal_attention, runner),
    ]
    print("Both agree with NumPy." if all(agree) else "A result is WRONG.")
    return 0 if all(agree) else 1


def _causal_attention(q: Array, k: Array, v: Array) -> Array:
    scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True) @ v)


def _show(title: str, function: Any, reference: Callable[..., Array], runner: Runner) -> bool:
    """Print one function's way from source to result, and say whether that is right."""
    # As it was written, since TVM prints an op's options without their names.
    name = function.attrs["global_symbol"]
    source = next(each for each in inspect.getsource(main).split("\n\n") if f"def {name}(" in each)
    print(f"== {title} ==\n\n{source[source.index('    @') :]}\n")

    print("The schedule's tensorize steps:")
    trace = str(schedule(function, runner.target).trace)
    for intrinsic, count in Counter(re.findall(r'sch\.tensorize\(.*tensor_intrin="(.*?)"', trace)).items():
        print(f'  {count} x sch.tensorize(..., "{intrinsic}")')

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "build is deprecated")
        module = tvm.build(function, target=runner.target)
    random = np.random.default_rng(0)
    *shapes, out_shape = ([int(extent) for extent in param.shape] for param in function.params)
    inputs = [random.standard_normal(shape).astype(np.float16) for shape in shapes]
    out = np.full(out_shape, np.nan, np.float16)
    runner.module(module, *inputs, out)
    print(f"\nRan on {runner}.")

    exact = reference(*(each.astype(np.float64) for each in inputs))
    error, plain_error = (float(np.abs(each - exact).max()) for each in (out, reference(*inputs)))
    allowed = 2 * plain_error + 2 * float(np.spacing(np.float16(np.abs(exact).max())))
    print(f"Largest error against NumPy in float64: {error:.2g}, where {allowed:.2g} is allowed.")
    print(f"NumPy's own error in float16: {plain_error:.2g}.\n")
    return error <= allowed
