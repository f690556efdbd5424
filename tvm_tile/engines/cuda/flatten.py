"""TVM's `FlattenBuffer`, kept away from the indices that it gets wrong.

It simplifies an index as a map of loop counters, and then loses the 2 of `(2 - u) % 4`. A reversed scan or a
mirrored read of a tile has such indices.
"""

from typing import Any

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.ops import call
from tvm_tile.tile.primitives import pure

_HIDDEN = pure("tt.hidden", "A value that no simplifier looks into.").arg("value").op()


def flatten_buffers() -> Any:
    hide = _body_pass("Hide", lambda body: ir.rewrite_accesses(body, _hide_descending))
    show = _body_pass("Show", lambda body: ir.replace_calls(body, _HIDDEN, lambda hidden: hidden.args[0]))
    return tvm.transform.Sequential([hide, tirx.transform.FlattenBuffer(), show])


def _body_pass(name: str, change: Any) -> Any:
    return tirx.transform.prim_func_pass(
        lambda func, *_: func.with_body(change(func.body)), opt_level=0, name=f"tvm_tile.{name}"
    )


def _divides_descending(node: Any) -> bool:
    """Whether anything in `node` divides a value that may fall as a variable rises."""
    dividends = [each.a for each in ir.collect(node, (tirx.FloorMod, tirx.FloorDiv))]
    if not dividends:
        return False
    if any(not isinstance(each.b, tirx.IntImm) for each in ir.collect(dividends, tirx.Sub)):
        return True
    factors = (factor for each in ir.collect(dividends, tirx.Mul) for factor in (each.a, each.b))
    return any(isinstance(factor, tirx.IntImm) and factor.value < 0 for factor in factors)


def _hide_descending(element: Expr) -> Expr:
    if not _divides_descending(element):
        return element
    indices = (call(_HIDDEN, each) if _divides_descending(each) else each for each in element.indices)
    return element.source[tuple(indices)]
