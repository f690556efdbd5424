"""What a traced function sees in place of an array that it captures.

It has the array's class, shape and dtype, and gives expressions for its elements. It refuses all that needs
their values, which only the kernel will know.
"""

import operator
from collections.abc import Callable, Iterator
from types import new_class
from typing import Any, NoReturn

import numpy as np
import tvm

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.tile.tracing import refuse

_LAYOUT = {"shape", "ndim", "dtype", "device", "itemsize", "size", "dim", "numel", "is_cuda"}
"""What a call's signature fixes, of an array of NumPy, torch or TVM."""


def stand_in(name: str, array: Any, buffer: Callable[[], Buffer]) -> Any:
    """`buffer()` gives the kernel's argument for the array. It is called if an element is read."""
    whole = _Array(name, array, buffer)
    if len(array.shape):
        return whole
    # An array with no axes is used as a number, so it is its one element.
    element = whole[()]
    space = {"__class__": array.__class__, "__getitem__": lambda _, index: whole[index]}
    space |= {each: getattr(array, each) for each in _LAYOUT if hasattr(array, each)}
    kind: Any = new_class("Element", (type(element),), exec_body=lambda body: body.update(space))
    made = kind.__new__(kind)
    made.__move_handle_from__(element)
    return made


class _Array:
    """An array, or the part of it at some leading indices. It is indexed as `a[i, j]` or as `a[i][j]`."""

    def __init__(
        self, name: str, array: Any, buffer: Callable[[], Buffer], at: tuple[Expr, ...] = ()
    ) -> None:
        self._name, self._array, self._buffer, self._at = name, array, buffer, at
        self.shape = array.shape[len(at) :]
        self.ndim, self.dtype = len(self.shape), array.dtype

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._array)

    def __getattr__(self, attribute: str) -> Any:
        if attribute in _LAYOUT and not self._at:
            return getattr(self._array, attribute)
        if attribute.startswith("__") or not hasattr(type(self._array), attribute):
            raise AttributeError(f"{type(self._array).__name__!r} object has no attribute {attribute!r}")
        self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise refuse(
            f"{self._name} is an array of shape {tuple(self._array.shape)}, which the kernel reads: "
            "give it one integer for each axis, and compute anything else from it outside the function"
        )

    __bool__ = __contains__ = __index__ = __float__ = __setitem__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __neg__ = __invert__ = _refuse
    __array__ = __array_ufunc__ = __array_function__ = _refuse
    __hash__ = object.__hash__

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        if len(parts) > self.ndim:
            self._refuse()
        at = (*self._at, *map(self._index, parts, self.shape))
        if len(parts) < self.ndim:
            return _Array(self._name, self._array, self._buffer, at)
        element = self._buffer()[at or (0,)]
        dtype = ir.dtype_of(element)
        # Arithmetic with an index would overflow a short float.
        return ir.cast("float32", element) if "float" in dtype and ir.itemsize(dtype) < 4 else element

    def _index(self, index: Any, extent: int) -> Expr:
        if tvm.ir.is_prim_expr(index) and "int" in ir.dtype_of(index):
            return index
        if isinstance(index, bool) or not isinstance(index, int | np.integer):
            self._refuse()
        if not -extent <= index < extent:
            raise IndexError(f"index {index} is outside an axis of length {extent} of {self._name}")
        return ir.i64(operator.index(index))
