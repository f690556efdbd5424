"""Apply the lowering that an op registers for a kind of target."""

from tvm_tile.ir import Expr
from tvm_tile.ops import op_attr
from tvm_tile.tile.integers import define_integers
from tvm_tile.tile.keys import TRUSTED


def lowering_of(call: Expr, target: str) -> Expr | None:
    """What a call of an op that is not TVM's stands for on a kind of target, if it says."""
    keys = (key(kind) for key in (op_attr.FLowerIntrinsic, op_attr.FLegalize) for kind in (target, "default"))
    lowering = next(filter(None, (key.get(call.op) for key in keys)), None)
    lowered = lowering(call) if lowering else call
    if lowered.same_as(call):
        return None
    return lowered if TRUSTED.get(call.op) else define_integers(lowered)
