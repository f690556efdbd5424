"""Run random Relax graphs with and without the pass, on the CPU. TVM's own build is the reference.

`python -m tests.integrations.graph_sweep FIRST STOP` tries those seeds, and fails if any result differs.
"""

import random
import sys

import numpy as np
import tvm
from tvm import relax
from tvm.relax import const, op

from tests.integrations.machines import on_cpu
from tvm_tile import ir
from tvm_tile.relax import DispatchTileKernels

N = tvm.tirx.Var("n", "int64")
SIZES = [1, 2, 3, 8, 17, 70]
UNARY = [op.tanh, op.sigmoid, op.negative, op.nn.relu, op.nn.gelu, op.nn.silu, op.abs, op.erf, op.cos]
BINARY = [op.add, op.subtract, op.multiply, op.maximum]


class RandomGraph:
    """Each method that takes `x` gives a new tensor from it, and keeps the values near 1."""

    def __init__(self, seed):
        self.choices, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.tensors = []

    def pick(self, options):
        return self.choices.choice(list(options))

    def array(self, shape, length):
        sizes = [ir.constant(ir.substitute(ir.i64(each), {N: ir.i64(length)})) for each in shape]
        return self.numbers.normal(size=sizes).astype("float32")

    def partner(self, x):
        """An earlier tensor in x's shape, or a constant that broadcasts to it."""
        alike = [each for each in self.tensors if ir.same(each.ty, x.ty)]
        if self.pick([True, False]):
            return self.pick(alike)
        shape = [self.pick([1, ir.constant(size) or 1]) for size in x.ty.shape]
        return const(self.array(shape[self.pick(range(len(shape) + 1)) :], 1))

    def unary(self, x):
        return self.pick(UNARY)(x)

    def binary(self, x):
        return self.pick(BINARY)(*self.choices.sample([x, self.partner(x)], 2))

    def scaled(self, x):
        return self.pick([op.multiply, op.divide])(x, const(self.pick([-2.0, 0.5, 1.0])))

    def folded(self, x):
        return x + self.unary(self.partner(x))

    def permuted(self, x):
        return op.permute_dims(x, self.choices.sample(range(x.ty.ndim), x.ty.ndim))

    def merged(self, x):
        shape, axis = list(x.ty.shape), self.pick(range(x.ty.ndim))
        if axis + 1 == len(shape) or len(shape) < 3:
            return op.expand_dims(x, axis) if len(shape) < 5 else x
        return op.reshape(x, [*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]])

    def sliced(self, x):
        axis = self.pick(range(x.ty.ndim))
        size = ir.constant(x.ty.shape[axis]) or 1
        start = self.pick(range(size))
        if x.ty.ndim > 2 and self.pick([True, False]):
            return op.take(x, const(start, "int64"), axis)
        return op.strided_slice(x, [axis], [start], [size], [self.pick([1, 1, 2])])

    def joined(self, x):
        return op.concat([x, self.unary(x)], self.pick(range(x.ty.ndim)))

    def reduced(self, x):
        reduction = self.pick([op.mean, op.max, op.variance])(x, self.pick(range(x.ty.ndim)), keepdims=True)
        return self.pick([reduction, x - reduction])

    def softmax(self, x):
        return op.nn.softmax(x, self.pick(range(x.ty.ndim)))

    def normalised(self, x):
        axis = self.pick([-1, -1, -2])
        x = self.pick([x, x - op.mean(x, axis, keepdims=True)])
        scaled = x / op.sqrt(op.mean(x * x, axis, keepdims=True) + const(0.5))
        return self.binary(self.emit(scaled))

    def linear(self, x):
        depth = ir.constant(x.ty.shape[-1])
        if depth is None:
            return x
        weights = self.array([self.pick([depth, *SIZES]), depth], 1) / np.float32(depth**0.5)
        return self.binary(self.emit(op.matmul(x, op.permute_dims(const(weights)))))

    def attention(self, x):
        q, k, v = (self.emit(self.pick([self.unary, self.scaled])(x)) for _ in range(3))
        last = x.ty.ndim - 1
        scores = self.emit(op.matmul(op.tanh(q), op.permute_dims(k, [*range(last - 1), last, last - 1])))
        for _ in range(self.pick(range(4))):
            scores = self.emit(self.pick([self.scaled, self.binary, op.tanh])(scores))
        return op.matmul(op.nn.softmax(scores), v)

    def emit(self, value):
        self.tensors.append(relax.BlockBuilder.current().emit(value))
        return self.tensors[-1]

    def module(self):
        shape = [self.pick([N, *SIZES]) for _ in range(self.pick([2, 3, 3, 4]))]
        shape = [size if size is N or n > len(shape) - 3 else min(size, 3) for n, size in enumerate(shape)]
        steps = [self.unary, self.binary, self.scaled, self.folded, self.permuted, self.merged, self.sliced]
        steps += [self.joined, self.reduced, self.softmax, self.normalised, self.linear, self.attention]
        x, builder = relax.Var("x", relax.TensorType(shape, "float32")), relax.BlockBuilder()
        self.tensors.append(x)
        with builder.function("main", [x]):
            with builder.dataflow():
                for _ in range(8):
                    self.emit(self.pick(steps)(self.pick([self.tensors[-1]] * 3 + self.tensors[-2:])))
                results = builder.emit_output(relax.Tuple([self.tensors[-1], self.pick(self.tensors)]))
            builder.emit_func_output(results)
        return builder.get(), shape


def check(seed):
    graph = RandomGraph(seed)
    mod, shape = graph.module()
    dispatched = DispatchTileKernels(graph.pick(["cpu", None]))(mod)
    relax.analysis.well_formed(dispatched)
    ours, stock = on_cpu(dispatched), on_cpu(mod)
    for length in 1, 19:
        x = graph.array(shape, length)
        for found, expected in zip(ours(x), stock(x), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3, strict=True)


def main(first, stop):
    failures = 0
    for seed in range(first, stop):
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(f"{seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{failures} of {stop - first} graphs failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
