"""Pictures of layouts, shared-memory banks, reductions and masks. Each function returns a matplotlib Figure.

The figures do not belong to pyplot: a notebook shows one that ends a cell, and `savefig` writes it.
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import ir
from .engines.cuda.simt import walk_layout
from .engines.layout import Layout
from .engines.storage import Shared
from .tile import ReduceRange

try:
    from matplotlib import colormaps
    from matplotlib.colors import to_rgb
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch, Rectangle
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "tvm_tile.plot needs matplotlib: pip install matplotlib", name=error.name
    ) from None

_PASTELS = colormaps["Set3"]([0, 1, 2, 3, 4, 5, 6, 7])[:, :3]
_MOST_LABELS = 2048
"""Above this many cells, numbers would be too small to read."""


class _Picture(Figure):
    def _repr_png_(self) -> bytes:
        # A notebook knows how to show a plain Figure only after pyplot has drawn one.
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def _panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Sequence[Any]]:
    figure = _Picture(figsize=(width, height), dpi=80, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def _cells(axes: Any, colours: Any, labels: Any, title: str, names: tuple[str, str]) -> None:
    """A matrix of coloured cells. Negative labels are left out. `names` label the rows and the columns."""
    axes.imshow(colours, interpolation="nearest", aspect="auto")
    axes.set(title=title, ylabel=names[0], xlabel=names[1])
    axes.locator_params(integer=True, min_n_ticks=1)
    if labels.size <= _MOST_LABELS:
        for (i, j), label in np.ndenumerate(labels):
            if label >= 0:
                axes.text(j, i, str(label), ha="center", va="center", fontsize=8)


def _pastel(numbers: Any) -> Any:
    # The second term keeps numbers that are eight apart, and often neighbours, distinct.
    return _PASTELS[(numbers + numbers // 8 * 3) % 8]


def layout(layout: Layout) -> Figure:
    """Which thread holds each element of a tile, and in which of its registers. Colours are threads."""
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, not {type(layout).__name__}")
    rows, columns = layout.shape if len(layout.shape) == 2 else (*layout.shape, 1)
    held = np.array([layout.holder(*at) for at in np.ndindex(layout.shape)]).reshape(rows, columns, 2)
    figure, panels = _panels(1, 2, np.clip(1.6 + 0.54 * columns, 8, 20), min(1.3 + 0.23 * rows, 10))
    threads, registers = held[..., 0], held[..., 1]
    colours = _pastel(threads)
    colours[threads == 0] = to_rgb("white")
    _cells(panels[0], colours, threads, "The thread that holds each element", ("row", "column"))
    _cells(panels[1], colours, registers, "Its register in that thread", ("row", "column"))
    key = [
        Patch(fc="white", ec="grey", label="thread 0's elements"),
        Patch(color=_pastel(1), label="each other thread has one colour, and colours repeat"),
    ]
    figure.legend(handles=key, loc="outside lower center", ncols=2)
    return figure


def banks(shape: tuple[int, int], itemsize: int = 2) -> Figure:
    """The first shared-memory bank of each 16 bytes of a matrix: stored densely, padded and swizzled.

    The box marks the eight rows that one matrix load reads together. Each that repeats a bank costs a pass.
    """
    if itemsize not in (1, 2, 4, 8):
        raise ValueError(f"itemsize must be 1, 2, 4 or 8, not {itemsize}")
    if len(shape) != 2 or min(shape) < 1 or shape[0] % 8 or shape[1] * itemsize % 32:
        raise ValueError(f"shape must be a multiple of 8 rows by a multiple of 32 bytes, not {shape}")
    i, j = np.mgrid[: shape[0], : shape[1] : 16 // itemsize]
    offsets = {
        "Dense": i * shape[1] + j,
        "Padded": Shared(shape, itemsize, swizzled=False).offset(i, j),
        "Swizzled": Shared(shape, itemsize, swizzled=True).offset(i, j),
    }
    figure, panels = _panels(1, 3, min(3 + 0.8 * i.shape[1], 20), min(0.9 + 0.2 * shape[0], 10))
    for axes, (name, offset) in zip(panels, offsets.items(), strict=True):
        bank = offset * itemsize // 4 % 32
        passes = np.bincount(bank[:8, 0]).max()
        title = f"{name}: 1 pass" if passes == 1 else f"{name}: {passes} passes"
        _cells(axes, _pastel(bank // 4), bank, title, ("row", "16-byte chunk"))
        axes.add_patch(Rectangle((-0.5, -0.5), 1, 8, fill=False, linewidth=2, clip_on=False, zorder=3))
    return figure


def _in_first_block(value: ir.Expr) -> int:
    """`value` with the grid's indices at 0."""
    value = ir.i32(value)
    zeros = {var: ir.cast(ir.dtype_of(var), 0) for var in ir.collect(value, ir.Var)}
    return int(ir.simplify(ir.substitute(value, zeros)))


def walk(walk: ReduceRange) -> Figure:
    """Which thread of the first block reads each element, and in which step. Memory runs left to right."""
    if not isinstance(walk, ReduceRange):
        raise TypeError(f"walk must be a ReduceRange, not {type(walk).__name__}")
    sizes = [ir.constant(walk.buffer.shape[axis]) for axis in walk.axes]
    shape = [size for size in sizes if size]
    if len(shape) != 2:
        raise ValueError("walk must be on a buffer whose shape is known, and not empty")
    first, start, end = map(
        _in_first_block, (walk.origin[walk.axes[0]], walk.coordinate_start, walk.coordinate_end)
    )
    step = walk_layout(walk.shape[0], walk.threads, walk.vector, walk.perpendicular, walk.cluster)
    threads, steps = np.full((2, *shape), -1)
    i, j = np.mgrid[: min(walk.shape[0], shape[0] - first), : end - start]
    steps[first + i, start + j] = j // walk.coordinate_step
    threads[first + i, start + j] = step.holder(i, j % walk.coordinate_step)[0]
    names = ("result", "coordinate")
    if walk.perpendicular:
        threads, steps, names = threads.T, steps.T, names[::-1]
    colours = np.where(steps[..., None] < 0, 1.0, _pastel(steps) * (1 - 0.08 * (threads[..., None] % 2)))
    rows, columns = steps.shape
    figure, (axes,) = _panels(1, 1, min(1.9 + 0.22 * columns, 16), min(0.9 + 0.23 * rows, 10))
    kind = "Perpendicular" if walk.perpendicular else "Parallel"
    _cells(axes, colours, threads, f"{kind} walk: the thread that reads each element", names)
    key = [Patch(color=_pastel(n), label=f"step {n}") for n in range(min(steps.max() + 1, 8))]
    figure.legend(handles=key, loc="outside right center")
    return figure


def blocks(kept: Any, visited: Any, shape: tuple[int, int]) -> Figure:
    """An attention mask under a kernel's blocks of `shape`.

    `kept[query, key]` is the mask, and `visited[x, y]` says whether the kernel multiplied that block.
    """
    kept, visited = np.asarray(kept, bool), np.asarray(visited, bool)
    if kept.ndim != 2 or len(shape) != 2 or min(shape) < 1:
        raise ValueError(f"kept must be a matrix and shape two positive sizes, not {kept.shape} and {shape}")
    counts = tuple(-(-length // size) for length, size in zip(kept.shape, shape, strict=True))
    if visited.shape != counts:
        raise ValueError(
            f"visited must have the shape {counts}, one entry for each block, not {visited.shape}"
        )
    i, j = np.indices(kept.shape)
    kinds = {
        "skipped": "white",
        "computed, then masked": "#fdb462",
        "kept, but skipped": "red",
        "kept": "#80b1d3",
    }
    kind = 2 * kept + visited[i // shape[0], j // shape[1]]
    figure, (axes,) = _panels(1, 1, 6.6, 4.4)
    colours = np.array([to_rgb(colour) for colour in kinds.values()])[kind]
    axes.imshow(colours, interpolation="nearest", aspect="auto", extent=(0, kept.shape[1], kept.shape[0], 0))
    axes.set(title=f"{visited.sum()} of {visited.size} blocks computed", ylabel="query", xlabel="key")
    axes.set_yticks(range(0, kept.shape[0] + 1, shape[0]))
    axes.set_xticks(range(0, kept.shape[1] + 1, shape[1]))
    axes.grid(color="grey")
    key = [Patch(fc=c, ec="grey", label=name) for n, (name, c) in enumerate(kinds.items()) if n in kind]
    figure.legend(handles=key[::-1], loc="outside right center")
    return figure
