"""The order of axes in which a walk reads an array best. Every size and stride must be known."""

from collections.abc import Sequence

from tvm_tile.schedules.common.views import View, runs

_WORTH_A_WALK = 32
"""A contiguous axis of this length is walked even if another reduced axis is longer."""


def by_stride(x: View, axes: Sequence[int]) -> list[int]:
    """The axes in the order of x's memory. Those that only repeat it come first."""
    return sorted(axes, key=lambda n: (x.strides[n] != 0, -abs(x.strides[n])))


def arrange(x: View, along: int) -> list[int | None]:
    """An order of x's axes for a walk along one.

    The walk's axis comes last, unless another is denser in memory: then that one follows it.
    """
    *outer, across = by_stride(x, [n for n in range(x.ndim) if n != along])
    step, beside = (abs(x.strides[n]) if x.shape[n] > 1 else 0 for n in (along, across))
    if 0 < beside < (step or 2):
        # Always as many axes, so that a batch of one needs no kernel of its own.
        return [*outer, along, across] if outer else [None, along, across]
    return [*outer, across, along]


def for_reduction(
    x: View, y: View, axes: Sequence[int], keeps_order: bool
) -> tuple[View, View, tuple[int, ...], int]:
    """x and y with the fewest axes, the reduced axes, and the one to walk. y must lack `axes`.

    With `keeps_order`, coordinates count through the reduced axes as they did.
    """
    # From here on the kept axes come first, and there is at least one of each kind.
    x = x.take([*(n for n in range(x.ndim) if n not in axes), *axes])
    rest = range(y.ndim, x.ndim)
    reduced = runs(rest if keeps_order else by_stride(x, rest), x) or [[]]
    kept = runs(by_stride(x, range(y.ndim)), x, y) or [[]]
    x, y = x.merge([*kept, *reduced]), y.merge(kept)

    rest = range(y.ndim, x.ndim)
    along = max(rest, key=lambda n: (x.strides[n] == 1 and x.shape[n] >= _WORTH_A_WALK, x.shape[n]))
    order = arrange(x, along)
    y = y.take([n for n in order if n not in rest])
    return x.take(order), y, tuple(map(order.index, rest)), order.index(along)


def as_rows(views: dict[str, View], axis: int, may_turn: bool) -> tuple[dict[str, View], int]:
    """The views with the fewest axes, in the first's memory order; and where `axis` is then: -1 or -2."""
    first, x = next(iter(views.items()))
    groups = runs(by_stride(x, [n for n in range(x.ndim) if n != axis]), *views.values()) or [[]]
    views = {name: each.merge([*groups, [axis]]) for name, each in views.items()}
    if not may_turn:
        return views, -1
    order = arrange(views[first], len(groups))
    return {name: each.take(order) for name, each in views.items()}, order.index(len(groups)) - len(order)
