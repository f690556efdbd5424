"""The scan as kernels call it. `scan_op.py` has the op."""

from collections.abc import Callable, Sequence
from typing import Any

from .formulas import Elementwise
from .primitives import coordinates, emit
from .reductions import merged_states
from .scan_op import SCAN, earlier
from .sources import as_window
from .tiles import AnyTile, ColumnWise, RowWise, Tile


def scan(
    tiles: Any,
    merge: Callable[[Any, Any], Any],
    axis: int,
    carry: AnyTile | Sequence[AnyTile] | None = None,
    reverse: bool = False,
) -> Any:
    """New tiles in which each element is merged with all those before it along `axis`.

    `merge(earlier, later)` joins two neighbouring states. They may be grouped in any way, but keep their
    order. With a list of tiles, each state, `carry` and the result are lists. With one tile, they are single.

    `carry` is the state before the first element, and becomes that after the last: a RowWise along axis 1,
    and a ColumnWise along axis 0. With `reverse`, the scan starts from the far end.
    """
    is_list = isinstance(tiles, list | tuple)
    sources = [as_window(each) for each in (tiles if is_list else [tiles])]
    if not sources or not all(isinstance(each, Elementwise) for each in sources):
        raise TypeError("scan: tiles must be a tile, or a list of them")
    carries = [carry] if isinstance(carry, AnyTile) else carry
    if carries is not None and not (
        isinstance(carries, list | tuple)
        and len(carries) == len(sources)
        and all(isinstance(each, AnyTile) for each in carries)
    ):
        raise TypeError("scan: carry must hold one RowWise or ColumnWise for each of tiles")
    classes: dict[Any, type[AnyTile]] = {RowWise.spans: RowWise, ColumnWise.spans: ColumnWise}
    results = [classes.get(each.spans, Tile)(each) for each in sources]
    rank = results[0].rank
    before = [earlier(n, each.dtype) for n, each in enumerate(results)]
    own = [each[coordinates(each.rank)] for each in results]
    states = (before, own) if is_list else (before[0], own[0])
    columns = [[each.tile for each in results], merged_states("scan", merge, states, results)]
    if carries is not None:
        columns.append([each.tile for each in carries])
    parts = (part for group in zip(*columns, strict=True) for part in group)
    emit(SCAN, axis + rank if axis in range(-rank, 0) else axis, reverse, carries is not None, *parts)
    return tuple(results) if is_list else results[0]
