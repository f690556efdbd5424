"""The kernels of a product, once its plan is chosen."""

from typing import Any

from tvm_tile.ir import Expr
from tvm_tile.schedules.matmul_plan import MatmulPlan
from tvm_tile.tile.primitives import Precision

from .epilogue import Epilogue
from .kernel import Implicit, Left, Matrices, Product, Right, whole_tiles
from .repack import Pair, needs_depth_last, repacked
from .split_k import split_k, stream_k


def multiply(
    a: Left,
    b: Right,
    c: Matrices,
    k: Expr,
    plan: MatmulPlan,
    epilogue: Epilogue,
    target: Any,
    precision: Precision = "full",
) -> None:
    """`c = epilogue(a @ b)`, in one kernel, or in two if the plan splits K."""
    product = Product(a, b, c, k, plan, precision)
    if not plan.fill:
        whole_tiles(product, epilogue)
    elif plan.stream:
        stream_k(product, epilogue)
    else:
        split_k(product, epilogue, target)


def multiply_matrices(
    a: Matrices | Implicit,
    b: Matrices | Implicit,
    c: Matrices,
    k: Expr,
    plan: MatmulPlan,
    repack: Pair,
    epilogue: Epilogue,
    target: Any,
    precision: Precision = "full",
) -> None:
    """`multiply`, after repacking the operands that `repack` names. The plan may transpose the product."""
    turns = needs_depth_last(plan.engine, a.dtype)
    if repack[0] and isinstance(a, Matrices):
        a = repacked("repacked_a", a, a.transposed and not turns)
    if repack[1] and isinstance(b, Matrices):
        b = repacked("repacked_b", b, b.transposed or turns)
    operands = (b.T, a.T, c.T) if plan.transposed else (a, b, c)
    multiply(*operands, k, plan, epilogue, target, precision)
