"""The interfaces that are made from one declaration agree."""

import inspect

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tvm_tile import ir
from tvm_tile.lowering.describe import describe, uses_tiles
from tvm_tile.relax import DispatchTileKernels
from tvm_tile.runtime.call import targets
from tvm_tile.runtime.call.dispatch import jobs
from tvm_tile.runtime.call.plan_choice import CHOOSER
from tvm_tile.schedules import tuned

FUNCTIONS = [getattr(tt, name) for name in tt.__all__ if hasattr(getattr(tt, name), "array_call")]
FUNCTIONS = [each for each in FUNCTIONS if inspect.isfunction(each)]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_written_signature_has_the_declared_names_and_defaults(function):
    written, declared = (
        {name: each.default for name, each in signature.parameters.items()}
        for signature in (inspect.signature(function), function.array_call.signature())
    )
    more = {tt.attention: {"blocks": None, "return_blocks": False}, tt.reduce: {"keepdims": False}}
    assert written == declared | more.get(function, {})


ATTENTION = (
    "q k v scale causal left right mask softcap sinks kv_lengths q_offsets kv_offsets page_table engine"
)
RELEASED = {
    "matmul": "a b bias epilogue out_dtype precision scale_a scale_b engine",
    "attention": ATTENTION,
    "attention_lse": ATTENTION,
    "merge_attention": "outputs lses engine",
    "reduce": "x op axis keepdims engine",
    "softmax": "x axis engine",
    "rms_norm": "x weight eps engine",
    "layer_norm": "x weight bias eps engine",
    "topk": "x k axis engine",
}


def test_schemas_only_grow_at_their_ends():
    torch = pytest.importorskip("torch")
    pytest.importorskip("tvm_tile.torch")
    for name, text in RELEASED.items():
        arguments, names = getattr(torch.ops.tvm_tile, name).default._schema.arguments, text.split()
        assert [each.name for each in arguments[: len(names)]] == names
        assert all(each.has_default_value() for each in arguments[len(names) :])


def script(name, inputs, outputs, **options):
    with ir.IRBuilder() as builder, ir.builder.prim_func(s_tir=True):
        ir.builder.func_name("main")

        def parameter(n, x):
            if not isinstance(x, np.ndarray):
                return x
            return ir.builder.arg(f"x{n}", ir.buffer(f"x{n}", x.shape, x.dtype.name, "global"))

        buffers = [parameter(*each) for each in enumerate([*inputs, *outputs])]
        T.evaluate(getattr(T.tt, name)(*buffers, **{key: parameter(key, x) for key, x in options.items()}))
    return builder.get()


def in_relax(build, inputs):
    builder = relax.BlockBuilder()
    params = [relax.Var(f"x{n}", relax.TensorType(x.shape, x.dtype.name)) for n, x in enumerate(inputs)]
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(builder.emit(build(*params)))
        builder.emit_func_output(result)
    (function,) = filter(uses_tiles, DispatchTileKernels()(builder.get()).functions.values())
    return function


def empty(*shape):
    size = 2 * int(np.prod(shape))
    memory = np.empty(size + 16, "uint8")
    return memory[-memory.ctypes.data % 16 :][:size].view("float16").reshape(shape)


def relax_attention(*arrays):
    return relax.op.nn.attention(*(relax.op.permute_dims(each, [0, 2, 1, 3]) for each in arrays))


R = relax.op
CASES = {
    "a batch of rows": ("matmul", [(256, 1, 512), (512, 256)], {}, R.matmul),
    "two batch axes": ("matmul", [(3, 5, 7, 64), (3, 1, 64, 40)], {}, R.matmul),
    "a column": ("matmul", [(2, 300, 64), (64, 1)], {}, R.matmul),
    "decoding": ("attention", [(2, 8, 1, 64), (2, 2, 999, 64), (2, 2, 999, 64)], {}, relax_attention),
    "ones after the axis": ("softmax", [(6, 3000, 1, 1)], {"axis": 1}, lambda x: R.nn.softmax(x, 1)),
    "odd inner axes": ("softmax", [(500, 4, 6)], {"axis": 0}, lambda x: R.nn.softmax(x, 0)),
    "two reduced axes": ("reduce", [(4, 900, 6)], {"op": "sum", "axis": (1, 2)}, None),
    "two kept axes": ("reduce", [(900, 16, 4)], {"op": "argmax", "axis": 0}, None),
    "all axes": ("reduce", [(70, 3000, 3)], {"op": "max"}, None),
    "ones after a top": ("topk", [(4, 9000, 1)], {"k": 3, "axis": 1}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_arrays_script_and_relax_ask_for_the_same_plan(case, monkeypatch):
    name, shapes, options, build = CASES[case]
    target, inputs, asked = targets.cuda("sm_90a").tvm, [empty(*shape) for shape in shapes], []

    def choose(planner, target, **problem):
        asked.append((tuned.problem_of(planner, **problem), planner(target, **problem)))
        return asked[-1][1]

    monkeypatch.setattr(tuned, "choose", choose)
    token = CHOOSER.set(choose)
    (job,) = jobs(target, getattr(tt, name), *inputs, **options)
    CHOOSER.reset(token)
    outputs = [np.empty(view.shape, view.dtype) for _, view in map(job.arrays.get, job.made)]
    describe(script(name, inputs, outputs, **{key: x for key, x in options.items() if key != "k"}), target)
    if build:
        describe(in_relax(build, inputs), target)
    assert asked == [asked[0]] * (3 if build else 2)


@pytest.mark.parametrize("engine", ["cpu", "mma"])
@pytest.mark.parametrize("batch", [(), (3, 1)])
def test_a_folded_batch_keeps_its_bias(run, batch):
    a, b, bias = (np.round(normal(0, *x)) for x in [(3, 5, 1, 16), (*batch, 24, 16), (3, 5, 1, 1)])
    c = np.zeros((3, 5, 1, 24), "float16")
    run.build(script("matmul", [a, b], [c], transpose_b=True, bias=bias, engine=run.engine))(a, b, c, bias)
    np.testing.assert_array_equal(c, a @ b.mT + bias)


def test_coordinates_count_through_rearranged_axes_in_the_order_given():
    x, y = normal(0, 5, 3, 40, dtype="float32"), np.zeros(3, "int64")
    tvm.tirx.build(script("reduce", [x], [y], op="argmax", axis=(2, 0)), target="llvm")(x, y)
    np.testing.assert_array_equal(y, x.transpose(1, 2, 0).reshape(3, -1).argmax(1))
