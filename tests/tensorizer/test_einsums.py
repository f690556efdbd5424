"""Random einsums of two operands, against NumPy's."""

import random

import numpy as np
import pytest
from tvm import te, tirx

import tvm_tile as tt
from tvm_tile.runtime import Runner

from .checks import function_of, small_integers

# Whether the left operand, the right operand and the result have an axis. Most are a matmul's.
ROLES = [(1, 0, 1), (0, 1, 1), (1, 1, 0)] * 3 + [(1, 1, 1)] * 2 + [(1, 0, 0), (0, 1, 0)]
DTYPES = [("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32"), ("float32", "float32")]


def einsum(seed):
    """A formula, its function, and the lengths of its axes, of which some may be symbolic."""
    draw = random.Random(seed)
    roles = dict(zip("abcdefg", [(1, 1, 0), *draw.choices(ROLES, k=draw.randint(1, 5))], strict=False))
    lengths = {name: draw.choice([1, 2, 3, 5, 8, 16, 24, 70]) for name in roles}
    while np.prod(list(lengths.values())) > 100_000:
        lengths[max(lengths, key=lengths.get)] //= 3
    extents = {name: tirx.Var(name, "int64") if draw.random() < 0.15 else lengths[name] for name in roles}
    left, right, out = (
        draw.sample(names, len(names)) for names in ([x for x in roles if roles[x][n]] for n in range(3))
    )
    dtype, sums = draw.choice(DTYPES)
    a, b = (te.placeholder([extents[x] for x in names], dtype) for names in (left, right))
    reduced = {name: te.reduce_axis((0, extents[name])) for name in roles if name not in out}

    def element(*position):
        at = dict(zip(out, position, strict=True)) | reduced
        factors = [x[tuple(at[name] for name in names)].astype(sums) for x, names in ((a, left), (b, right))]
        return te.sum(factors[0] * factors[1], list(reduced.values()))

    formula = f"{''.join(left)},{''.join(right)}->{''.join(out)}"
    return formula, function_of(a, b, te.compute([extents[x] for x in out], element)), lengths


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.long) for n in range(3, 300))]
)
def test_a_random_einsum(seed):
    formula, func, lengths = einsum(seed)
    run = [Runner("cpu"), Runner(arch="sm_80"), Runner("cpu"), Runner(arch="sm_90a")][seed % 4]
    a, b, c = small_integers(func, seed, **lengths)
    run.build(tt.tensorize(func, run.target))(a, b, c)
    np.testing.assert_array_equal(
        c, np.einsum(formula, a.astype("int64"), b.astype("int64")), err_msg=formula
    )
