"""Read and edit the bytes in which TVM packs a module's imports. TVM has no interface for either job.

The bytes hold the tree of imports as two lists, then each module's kind and content. Every list and every
string follows its 64-bit length.
"""

import struct
from dataclasses import dataclass, replace
from typing import Any, Self

import tvm

_LIBRARY = b"_lib"
"""The kind that stands for the host's machine code, which is linked and so has no content here."""
_TENSOR_MAP = 1  # In TVM's tags for a kernel's arguments.


@dataclass(frozen=True)
class KernelSignature:
    """How TVM's runtime calls a kernel."""

    arguments: int
    tensor_maps: frozenset[int]
    """Which of the arguments point at a tensor map that is passed by value."""
    launch_tags: tuple[str, ...]
    """The meanings of the values that follow the arguments."""


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.offset = data, 0

    def _take(self, size: int) -> bytes:
        if self.offset + size > len(self.data):
            raise ValueError("this version of TVM serialises modules in a format that tvm_tile cannot read")
        self.offset += size
        return self.data[self.offset - size : self.offset]

    def count(self) -> int:
        return int.from_bytes(self._take(8), "little")

    def string(self) -> bytes:
        return self._take(self.count())

    def integers(self, size: int) -> list[int]:
        return [int.from_bytes(self._take(size), "little") for _ in range(self.count())]


def _string(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


@dataclass(frozen=True)
class PackedImports:
    """The imports of a module that holds one CUDA module, cut around that one's code."""

    before: bytes
    format: bytes
    signature_table: bytes
    code: bytes
    after: bytes

    @classmethod
    def of(cls, module: Any) -> Self:
        sized = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
        reader = _Reader(_Reader(sized).string())
        reader.integers(8)  # Where each module's children start in the next list.
        reader.integers(8)
        while (kind := reader.string()) != b"cuda":
            if kind != _LIBRARY:
                reader.string()
        before = reader.data[: reader.offset]
        cuda = _Reader(reader.string())
        format = cuda.string()
        table_start = cuda.offset
        _read_signatures(cuda)
        table = cuda.data[table_start : cuda.offset]
        return cls(before, format, table, cuda.string(), after=reader.data[reader.offset :])

    @property
    def signatures(self) -> dict[str, KernelSignature]:
        return _read_signatures(_Reader(self.signature_table))

    def with_machine_code(self, image: bytes) -> Self:
        return replace(self, format=b"cubin", code=image)

    def __bytes__(self) -> bytes:
        cuda = _string(self.format) + self.signature_table + _string(self.code)
        return _string(self.before + _string(cuda) + self.after)


def _read_signatures(reader: _Reader) -> dict[str, KernelSignature]:
    signatures = {}
    for _ in range(reader.count()):
        name = reader.string().decode()
        reader.string()  # The name again.
        dtypes = reader.integers(4)
        launch_tags = tuple(reader.string().decode() for _ in range(reader.count()))
        tensor_maps = frozenset(n for n, tag in enumerate(reader.integers(4)) if tag == _TENSOR_MAP)
        signatures[name] = KernelSignature(len(dtypes), tensor_maps, launch_tags)
    return signatures
