"""A fatbin: machine code, with the PTX that the driver compiles for any later card.

NVIDIA's nvFatbin library makes the same bytes, which a test checks. It comes neither with PyTorch nor with
every toolkit, so it cannot be counted on where only those are installed.
"""

import re
import struct

from .archs import capability
from .nvrtc import Compiled

MAGIC = struct.pack("<I", 0xBA55ED50)
_PTX, _CUBIN = 1, 2
_FORMAT = 0x101
_LINUX_64_BIT, _HAS_COMPATIBILITY = 0x11, 1 << 24
_SUFFIX_FLAGS = {"a": 1 << 20, "f": 1 << 21}
# Kind, format, header size, payload size, where the options are, version (minor, major), arch, flags.
_ENTRY = struct.Struct("<HHIQ4xIHHI8xQ16x")
_OPTIONS = struct.Struct("<II")  # Where their bytes are, and how many.


def fatbin(compiled: Compiled, arch: str) -> bytes:
    version = re.search(r"\.version (\d+)\.(\d+)", compiled.ptx)
    assert version is not None
    flags = _LINUX_64_BIT | _SUFFIX_FLAGS.get(arch[-1], 0)
    # From sm_100 on, the driver reads in the header which cards the machine code suits.
    compatibility = _section(compiled.cubin, b".nv.compat") if capability(arch) >= 100 else None
    cubin_flags = flags if compatibility is None else flags | _HAS_COMPATIBILITY
    cubin_version = 1, compiled.cubin[8]  # The ELF header's ABI version.
    entries = _entry(_CUBIN, compiled.cubin, cubin_version, arch, cubin_flags, compatibility)
    entries += _entry(
        _PTX, compiled.ptx.encode() + b"\0", (int(version[1]), int(version[2])), arch, flags, b""
    )
    return MAGIC + struct.pack("<HHQ", 1, 16, len(entries)) + entries


def _entry(
    kind: int, payload: bytes, version: tuple[int, int], arch: str, flags: int, options: bytes | None
) -> bytes:
    tail = b""
    if options is not None:
        tail = _OPTIONS.pack(_ENTRY.size + _OPTIONS.size, len(options)) + _padded(b"\0" + options)
    payload, (major, minor) = _padded(payload), version
    header_size, options_offset = _ENTRY.size + len(tail), _ENTRY.size if tail else 0
    header = _ENTRY.pack(
        kind, _FORMAT, header_size, len(payload), options_offset, minor, major, capability(arch), flags
    )
    return header + tail + payload


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)


def _section(elf: bytes, name: bytes) -> bytes:
    table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", elf, 40)
    sections = [struct.unpack_from("<I20xQQ", elf, table + n * entry_size) for n in range(count)]
    names = sections[names_index][1]
    start, size = next(rest for at, *rest in sections if elf.startswith(name + b"\0", names + at))
    return elf[start : start + size]
