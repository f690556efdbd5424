"""`T.tt.compute`, which carries a formula to the build, where the target and the tuned plans are known."""

from typing import Any

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Expr
from tvm_tile.ops import Arguments, OpDef, call
from tvm_tile.schedules.common.user_functions import ARGUMENT
from tvm_tile.schedules.matmul_plan import MatmulPlan

from .contraction import contract, is_matmul
from .elementwise import elementwise
from .factors import factors_of
from .formula import Formula, Merge, Precision
from .groups import with_groups_split
from .reduction import reduce_formula


def call_compute(formula: Formula, engine: str | None, precision: str) -> Expr:
    """The call for a formula that has an axis for each of its result's."""
    variables = [*formula.position, *formula.reduced]
    if formula.total is not None:
        variables.append(formula.total)
    arguments = {var: call(ARGUMENT, n, ir.dtype_of(var)) for n, var in enumerate(variables)}
    value = ir.substitute(formula.value, arguments)
    if formula.term is None:
        return call(COMPUTE, formula.out, value)
    term, extents = ir.substitute(formula.term, arguments), [formula.extents[x] for x in formula.reduced]
    return call(
        COMPUTE, formula.out, value, term, tuple(extents), formula.merge, ir.dtype_of(term), engine, precision
    )


def _formula(args: Arguments) -> Formula:
    out = args.Y
    lengths = [ir.simplify(ir.i64(each)) for each in (*out.shape, *args.over)]
    indices = [
        ir.i64(0) if ir.constant(each) == 1 else ir.Var(f"axis{n}", "int64") for n, each in enumerate(lengths)
    ]
    extents = {axis: each for axis, each in zip(indices, lengths, strict=True) if isinstance(axis, ir.Var)}
    position, reduced = indices[: len(out.shape)], indices[len(out.shape) :]
    total = ir.Var("total", args.dtype)

    def read(value: Expr, dtype: str) -> Expr:
        return ir.replace_calls(ir.cast(dtype, value), ARGUMENT, lambda x: [*indices, total][int(x.args[0])])

    value = read(args.value, ir.dtype_of(out))
    if args.term is None:
        return Formula(out, tuple(position), extents, value)
    axes = tuple(each for each in reduced if isinstance(each, ir.Var))
    return Formula(out, tuple(position), extents, value, total, read(args.term, args.dtype), args.merge, axes)


def describe(
    formula: Formula,
    target: Any,
    engine: str | None = None,
    precision: Precision = "full",
    plan: MatmulPlan | None = None,
) -> None:
    """The kernels of a formula. `engine`, `precision` and `plan` apply if it is a contraction."""
    factors = factors_of(formula, target, precision)
    if factors is not None and (split := with_groups_split(formula, factors.left, factors.right)):
        describe(split, target, engine, precision, plan)
    elif factors is not None and is_matmul(formula, factors, target):
        contract(formula, factors, target, engine, precision, plan)
    elif formula.term is not None:
        reduce_formula(formula, target)
    else:
        elementwise(formula, target)


def _describe(args: Arguments, target: Any) -> None:
    describe(_formula(args), target, args.engine, args.precision)


COMPUTE = (
    OpDef(
        "tt.compute",
        "Each element of Y is `value`. Its arguments are Y's indices, those of the axes `over`, and `term` "
        "merged over those axes in `dtype`. `tt.tensorize` writes these calls.",
    )
    .arg("Y", "buffer")
    .arg("value", "any")
    .arg("term", "any", default=None)
    .arg("over", "any", default=())
    .option("merge", Merge, default="sum")
    .option("dtype", str, default="float32")
    .option("engine", str | None, default=None)
    .option("precision", Precision, default="full")
    .set_attr(tt.DESCRIBE, _describe)
    .set_attr(tt.TRUSTED, True)
    .op()
)
