"""NumPy's conventions for a product, and the form of it that the planner sees."""

from collections.abc import Sequence

from tvm_tile.ir import Expr
from tvm_tile.schedules.common.views import View, equal, runs

Outputs = dict[str, View]
"""C, and the arrays that broadcast to it, such as the bias and the scales."""


def result_shape(a: View, b: View) -> tuple[Expr, ...]:
    """As `numpy.matmul` gives it."""
    for each in (a, b):
        if each.ndim == 0:
            raise ValueError(f"{each.source} must have at least one axis")
    shorter, longer = sorted((a.shape[:-2], b.shape[:-2]), key=len)
    batch = list(longer)
    for axis in range(-len(shorter), 0):
        if equal(batch[axis], 1):
            batch[axis] = shorter[axis]
        elif not (equal(shorter[axis], 1) or equal(shorter[axis], batch[axis])):
            raise ValueError(f"the batches of a {a.shape} and b {b.shape} do not broadcast")
    rows = [a.shape[-2]] if a.ndim > 1 else []
    columns = [b.shape[-1]] if b.ndim > 1 else []
    return *batch, *rows, *columns


def as_matrices(a: View, b: View, c: View, elementwise: dict[str, View]) -> tuple[View, View, Outputs]:
    """With a row for a vector on the left, and a column for one on the right."""
    outputs = {"C": c} | {name: each.broadcast_to(c.shape) for name, each in elementwise.items()}
    if b.ndim == 1:
        b, outputs = b.insert(-1), {name: each.insert(-1) for name, each in outputs.items()}
    if a.ndim == 1:
        a, outputs = a.insert(-2), {name: each.insert(-2) for name, each in outputs.items()}
    return a, b, outputs


def broadcast_shape(name: str, c: Sequence[Expr]) -> Sequence[Expr]:
    """What the bias or a scale must broadcast to. The scale of A has one column, and that of B one row."""
    if name == "scale_a":
        return [*c[:-1], 1]
    return [*c[:-2], 1, c[-1]] if name == "scale_b" else c


def fold_batch(a: View, b: View, outputs: Outputs) -> tuple[View, View, Outputs]:
    """The same product with the fewest batch axes. Those along which b repeats become more rows."""
    shape = outputs["C"].shape
    batch, is_batched = shape[:-2], b.ndim > 2
    wanted: list[tuple[View, Sequence[Expr]]] = [(each, (*batch, *each.shape[-2:])) for each in (a, b)]
    wanted += [(each, broadcast_shape(name, shape)) for name, each in outputs.items()]
    if not all(view.broadcasts_to(full) for view, full in wanted):
        return a, b, outputs  # Only the sizes at run time will tell which axes repeat.
    a, b = (each.broadcast_to((*batch, *each.shape[-2:])) for each in (a, b))
    outputs = {name: each.broadcast_to(shape) for name, each in outputs.items()}

    row_axis = len(batch)
    b_by_row = b.take([*range(row_axis), None]).broadcast_to(a.shape[:-1])
    groups = runs(range(row_axis + 1), a, b_by_row, *outputs.values())
    rows = groups.pop() if groups and equal(b_by_row.strides[groups[-1][-1]], 0) else []
    if is_batched and not groups:
        groups = [[]]  # So that a batch of one needs no kernel of its own.
    a = a.merge([*groups, rows, [-1]]).without_repeats(slice(-2))
    b = b.merge([*groups, [-2], [-1]]).without_repeats(slice(-2))
    outputs = {name: each.merge([*groups, rows, [-1]]) for name, each in outputs.items()}
    return a, b, {name: each if name == "C" else _least(each) for name, each in outputs.items()}


def _least(view: View) -> View:
    """The least that broadcasts to a view. The kernel then knows which elements are equal."""
    view = view.without_repeats()
    first = next((axis for axis, size in enumerate(view.shape) if not equal(size, 1)), view.ndim - 1)
    return view.take(range(first, view.ndim))


def with_ones_fixed(view: View) -> View:
    """A bias or a scale as an array call's kernel takes it."""
    is_matrix = view.ndim > 1 and 1 not in view.shape[-2:]  # Only a matrix is read in vectors.
    ones = [axis for axis, size in enumerate(view.shape) if size == 1]
    return (view if is_matrix else view.unaligned()).fixed(*ones)
