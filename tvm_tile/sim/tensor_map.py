"""TMA tensor maps, with the checks of `cuTensorMapEncodeTiled`."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from .errors import Fault, KernelError
from .scalar_types import DTYPES, Array

SIZE = 128
_MAGIC = b"TMAP"
# The real encoding is private to the driver. This one has the same size, so that kernels can copy it.
_FORMAT = struct.Struct("<4s4sQBB??5Q4Q5H5B")
ELEMENT_TYPES = {"bool": "u8", "int8": "u8", "float8_e4m3fn": "u8", "float8_e5m2": "u8", "int16": "u16"}
ELEMENT_TYPES |= {"uint8": "u8", "uint16": "u16", "uint32": "u32", "uint64": "u64", "int32": "s32"}
ELEMENT_TYPES |= {"int64": "s64", "float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}


@dataclass(frozen=True)
class Descriptor:
    """The driver's view of a map: innermost dimension first, and strides in bytes from the second on."""

    type: str
    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    steps: Sequence[int]
    swizzle: int  # bytes; 0 for none
    nan_fill: bool
    rounds: bool = False  # whether a load rounds f32 to tf32

    @property
    def item_size(self) -> int:
        return DTYPES[self.type].itemsize

    def encode(self) -> bytes:
        self._check()
        rank, pad = len(self.shape), [0] * (5 - len(self.shape))
        head = (_MAGIC, self.type.encode(), self.address, rank, self.swizzle, self.nan_fill, self.rounds)
        lists = [n for values in (self.shape, self.strides, self.box, self.steps) for n in (*values, *pad)]
        return _FORMAT.pack(*head, *lists).ljust(SIZE, b"\0")

    def _check(self) -> None:
        def require(condition: bool, rule: str, found: object) -> None:
            if not condition:
                raise KernelError("bad tensor map", f"{rule}, not {found}")

        require(1 <= len(self.shape) <= 5, "the rank must be from 1 to 5", len(self.shape))
        require(len(self.box) == len(self.shape), "the box must have the tensor's rank", self.box)
        require(self.address % 16 == 0, "the address must be a multiple of 16", hex(self.address))
        require(all(1 <= n <= 2**32 for n in self.shape), "extents must be from 1 to 2**32", self.shape)
        strides_fit = all(n % 16 == 0 and 0 <= n < 2**40 for n in self.strides)
        require(strides_fit, "strides must be multiples of 16 bytes below 2**40", self.strides)
        require(all(1 <= n <= 256 for n in self.box), "box extents must be from 1 to 256", self.box)
        steps_fit = self.steps[0] == 1 and all(1 <= n <= 8 for n in self.steps)
        require(steps_fit, "element strides must be from 1 to 8, and 1 innermost", self.steps)
        row = self.box[0] * self.item_size
        require(row % 16 == 0, "a row of the box must be a multiple of 16 bytes", row)
        require(self.swizzle in (0, 32, 64, 128), "the swizzle must be 0, 32, 64 or 128 bytes", self.swizzle)
        require(
            row <= (self.swizzle or row), f"a row of the box must fit the {self.swizzle}-byte swizzle", row
        )
        require("f" in self.type or not self.nan_fill, "NaN fill needs a float type", self.type)


@lru_cache(maxsize=64)
def decode(data: bytes) -> Descriptor:
    magic, type_, address, rank, swizzle, nan_fill, rounds, *lists = _FORMAT.unpack_from(data)
    if magic != _MAGIC:
        raise Fault("bad tensor map", "the address holds no tensor map")
    shape, strides, box, steps = lists[:rank], lists[5 : 4 + rank], lists[9 : 9 + rank], lists[14 : 14 + rank]
    return Descriptor(
        type_.rstrip(b"\0").decode(), address, shape, strides, box, steps, swizzle, nan_fill, rounds
    )


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A tensor map over an array, for `launch_ptx`. `box` is in the order of the array's axes."""

    array: Array
    box: Sequence[int]
    swizzle: int = 0
    nan_fill: bool = False

    def encode(self, address: int) -> bytes:
        array = self.array
        if array.dtype.name not in ELEMENT_TYPES:
            raise KernelError("bad tensor map", f"there is no element type for {array.dtype}")
        if array.ndim and array.strides[-1] != array.itemsize:
            raise KernelError("bad tensor map", "the last axis must be contiguous")
        shape, strides, box = array.shape[::-1], array.strides[-2::-1], self.box[::-1]
        steps = [1] * array.ndim
        type_ = ELEMENT_TYPES[array.dtype.name]
        return Descriptor(type_, address, shape, strides, box, steps, self.swizzle, self.nan_fill).encode()
