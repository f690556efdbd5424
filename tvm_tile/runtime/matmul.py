"""`tt.matmul` on arrays."""

from math import prod
from typing import Any, Literal

import numpy as np

from tvm_tile.schedules.common.views import View, runs
from tvm_tile.schedules.matmul.epilogue import SCALES, working_dtype
from tvm_tile.schedules.matmul.op import MATMUL
from tvm_tile.schedules.matmul.quantized_op import QUANTIZED_MATMUL
from tvm_tile.schedules.matmul.repack import choose_repack
from tvm_tile.schedules.matmul_plan import MatmulPlan, plan_matmul

from .call.dispatch import run
from .call.job import Job
from .call.lifting import is_function, lift, traced
from .quantize import QuantizedWeights


def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    epilogue: Any = None,
    out_dtype: Any = None,
    precision: Literal["full", "tf32"] = "full",
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    out: Any = None,
    engine: str | None = None,
    plan: MatmulPlan | None = None,
) -> Any:
    """`epilogue(a @ b * scale_a * scale_b + bias)`, with the vectors and batches of `numpy.matmul`.

    `bias` broadcasts to the result, `scale_a` to (..., M, 1) and `scale_b` to (..., 1, N). `epilogue` is
    "relu", "gelu", "gelu_tanh", "silu" or a function of one TIR expression. `precision="tf32"` lets
    tensor cores multiply float32. Shorter floats accumulate in float32. int8 accumulates in int32, which
    is its result's dtype unless it is scaled. `b` may be weights from `tt.quantize`.
    """
    arguments = lift(locals(), "epilogue")
    if type(b) is QuantizedWeights:
        weights = {"b": b.packed, "b.scales": b.scales, "b.depth": b.depth, "b.group": b.group}
        return run(_prepare_quantized, arguments | weights)
    return run(_prepare, arguments)


def _prepare(job: Job) -> View:
    if isinstance(job.arguments["a"], QuantizedWeights):
        raise TypeError(
            "only b can be quantised weights; for `w @ x`, quantise `w.T` and multiply `x.T` by it"
        )
    a, b = job.array("a"), job.array("b")
    scales = {name: view for name in SCALES if (view := job.optional(name)) is not None}
    out, a, b, results = _as_matrices(
        job, a, b, a.dtype if "float" in a.dtype else "float32" if scales else "int32"
    )
    options = job.options("engine", "precision") | {"epilogue": _epilogue(job, a, out)}
    job.check(MATMUL, A=a, B=b, **results, **scales, **options)

    a, b, results = _merge_batches(a, b, results | _spread(scales, results["C"].shape))
    sizes = _sizes(a, results["C"])
    is_fused = len(results) > 1 or options["epilogue"] is not None
    plan = job.plan(plan_matmul, a.dtype, *sizes, job["precision"], is_fused)
    transpose_a = a.T.has_unit_stride and not a.has_unit_stride
    # A single column is best read as a row.
    transpose_b = b.T.has_unit_stride and (not b.has_unit_stride or b.shape[-1] == 1)
    a, b = a.T if transpose_a else a, b.T if transpose_b else b
    unaligned = not a.is_aligned, not b.is_aligned
    repack = choose_repack(plan, a.dtype, sizes, unaligned, (transpose_a, transpose_b))
    job.call(
        MATMUL,
        A=_once(a, -2) if repack[0] else a,
        B=_once(b, -2) if repack[1] else b,
        **_without_repeats(results),
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        plan=plan,
        repack=repack,
        **options,
    )
    return out


def _prepare_quantized(job: Job) -> View:
    a, packed, scales = job.array("a"), job.array("b"), job.array("b.scales")
    if any(job.arguments[name] is not None for name in SCALES) or job["precision"] != "full":
        raise ValueError("scale_a, scale_b and precision do not apply to quantised weights")
    if packed.ndim != 3 or packed.shape[-1] not in (16, 32):
        raise ValueError(f"b.packed must be as tt.quantize made it, not of the shape {packed.shape}")
    b = View.dense("b", a.dtype, (job["b.depth"], packed.shape[1]))
    out, a, b, results = _as_matrices(job, a, b, a.dtype)
    if a.shape[-1] != b.shape[0]:
        raise ValueError(
            f"a and b differ in their inner size: a is {job.array('a').shape} and b is {b.shape}"
        )
    options = {"W": packed.fixed(-1), "scales": scales, "group": job["b.group"], "engine": job["engine"]}
    options["epilogue"] = _epilogue(job, a, out)
    job.check(QUANTIZED_MATMUL, A=a, **results, **options)

    a, _, results = _merge_batches(a, b, results)
    is_fused, bits = len(results) > 1 or options["epilogue"] is not None, packed.shape[-1] // 4
    plan = job.plan(plan_matmul, a.dtype, *_sizes(a, results["C"]), "full", is_fused, bits)
    job.call(QUANTIZED_MATMUL, A=a, **_without_repeats(results), plan=plan, **options)
    return out


def _as_matrices(job: Job, a: View, b: View, dtype: str) -> tuple[View, View, View, dict[str, View]]:
    """The result, then with no vectors: a, b, and the arrays of the result's shape by the op's names."""
    out = job.result("out", _result_shape(a, b), job.dtype("out_dtype", dtype))
    results = {"C": out}
    if (bias := job.optional("bias")) is not None:
        results["bias"] = bias.broadcast_to(out.shape)
    if b.ndim == 1:
        b, results = b.insert(-1), {name: each.insert(-1) for name, each in results.items()}
    if a.ndim == 1:
        a, results = a.insert(-2), {name: each.insert(-2) for name, each in results.items()}
    return out, a, b, results


def _sizes(a: View, c: View) -> tuple[int, ...]:
    """The batch, M, N and K."""
    return prod(c.shape[:-2]), *c.shape[-2:], a.shape[-1]


def _epilogue(job: Job, a: View, out: View) -> Any:
    if job["epilogue"] is None or isinstance(job["epilogue"], str):
        return job["epilogue"]
    if not is_function(job, "epilogue"):
        raise TypeError(f"epilogue must be a name or a function, not {type(job['epilogue']).__name__}")
    return traced(job, "epilogue", working_dtype(a.dtype, out.dtype))


def _spread(scales: dict[str, View], shape: tuple[int, ...]) -> dict[str, View]:
    """Scales with the result's shape. That of a has one column, and that of b one row."""
    own = {"scale_a": (*shape[:-1], 1), "scale_b": (*shape[:-2], 1, shape[-1])}
    return {name: each.broadcast_to(own[name]).broadcast_to(shape) for name, each in scales.items()}


def _once(view: View, stop: int | None = None) -> View:
    """With length 1 for each axis before `stop` along which the view repeats."""
    shape = [
        1 if stride == 0 else extent for extent, stride in zip(view.shape[:stop], view.strides, strict=False)
    ]
    return view._replace(shape=(*shape, *view.shape[len(shape) :]))


def _without_repeats(results: dict[str, View]) -> dict[str, View]:
    """Beside C, the least that broadcasts to each view. The kernel then knows which elements are equal."""

    def least(view: View) -> View:
        first = next((axis for axis, extent in enumerate(view.shape) if extent != 1), view.ndim - 1)
        view = view.take(range(first, view.ndim))
        ones = [axis for axis, extent in enumerate(view.shape) if extent == 1]
        is_matrix = view.ndim > 1 and 1 not in view.shape[-2:]  # Only a matrix is read in vectors.
        return (view if is_matrix else view.unaligned()).fixed(*ones)

    return {name: view if name == "C" else least(_once(view)) for name, view in results.items()}


def _result_shape(a: View, b: View) -> tuple[int, ...]:
    for each in (a, b):
        if each.ndim == 0:
            raise ValueError(f"{each.source} must have at least one axis")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"the batches of a {a.shape} and b {b.shape} do not broadcast") from None
    return *batch, *a.shape[-2:-1], *b.shape[1:][-1:]


def _merge_batches(a: View, b: View, results: dict[str, View]) -> tuple[View, View, dict[str, View]]:
    """The same product with the fewest batch axes. Those along which b repeats become more rows."""
    batch, is_batched = results["C"].shape[:-2], b.ndim > 2
    a, b = (each.broadcast_to((*batch, *each.shape[-2:])) for each in (a, b))
    row = len(batch)
    b_by_row = b.take([*range(row), None]).broadcast_to(a.shape[:-1])
    groups = runs(range(row + 1), a, b_by_row, *results.values())
    rows = groups.pop() if groups and b_by_row.strides[groups[-1][-1]] == 0 else []
    if is_batched and not groups:
        groups = [[]]  # So that a batch of one needs no kernel of its own.
    a, *merged = (each.merge([*groups, rows, [-1]]) for each in (a, *results.values()))
    return a, b.merge([*groups, [-2], [-1]]), dict(zip(results, merged, strict=True))
