"""Put Relax's own ops for GELU and SiLU where a graph spells them out, so that a product can take them in."""

from functools import partial

import ml_dtypes
from tvm import relax

from tvm_tile.activations import Step, activations_of
from tvm_tile.ir import Expr
from tvm_tile.schedules.rowwise.normalise import FLOATS

from .dataflow import Graph
from .tensors import dtype_of, is_known, number_of


def spelled_activations(graph: Graph) -> dict[Expr, Expr]:
    calls, normalize = {}, relax.BlockBuilder().normalize
    for x in graph.values:
        if len(graph.all_users(x)) < 2 or not is_known(x) or dtype_of(x) not in FLOATS:
            continue
        tolerance = max(float(ml_dtypes.finfo(dtype_of(x)).eps) / 2, 1e-14)
        for name, (*_, result) in activations_of(x, graph.all_users, partial(_step, graph), tolerance):
            if result.ty.ndim == x.ty.ndim:
                calls[result] = normalize(getattr(relax.op.nn, name)(x))
    return calls


def _step(graph: Graph, var: Expr) -> Step | None:
    if graph.op_of(var) is None or not all(map(is_known, graph.values[var].args)):
        return None
    arguments = [each if number_of(each) is None else number_of(each) for each in graph.values[var].args]
    return Step(graph.op_of(var), arguments)
