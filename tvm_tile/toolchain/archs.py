"""What each NVIDIA architecture allows a kernel, and how many blocks then fit on a multiprocessor."""

import re
from dataclasses import dataclass

WARP_SIZE = 32
OLDEST = "sm_75"
"""CUDA 13 compiles for nothing older."""
_KIB = 1024


@dataclass(frozen=True)
class Limits:
    """One architecture's limits. Shared memory is in bytes, and an SM is a multiprocessor."""

    shared_per_block: int
    """Static and dynamic together. Static alone is capped by `static_shared_per_block`."""
    shared_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int
    static_shared_per_block: int = 48 * _KIB
    threads_per_block: int = 1024
    registers_per_thread: int = 255
    registers_per_sm: int = 65536

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many blocks one SM runs at once, given a thread's registers; 0 if the launch would fail."""
        if (
            threads > self.threads_per_block
            or registers > self.registers_per_thread
            or shared_bytes > self.shared_per_block
        ):
            return 0
        warps = _round_up(threads, WARP_SIZE) // WARP_SIZE
        # Each quarter of an SM has its own registers, and hands them to a warp 256 at a time.
        warps_by_registers = 4 * (self.registers_per_sm // 4 // _round_up(registers * WARP_SIZE, 256))
        reserved = self.shared_per_sm - self.shared_per_block  # What the driver takes for each block.
        return min(
            self.blocks_per_sm,
            min(self.threads_per_sm // WARP_SIZE, warps_by_registers) // warps,
            self.shared_per_sm // _round_up(shared_bytes + reserved, 128 if reserved else 256),
        )


LIMITS = {
    "sm_75": Limits(64 * _KIB, 64 * _KIB, 1024, 16),
    "sm_80": Limits(163 * _KIB, 164 * _KIB, 2048, 32),
    "sm_86": Limits(99 * _KIB, 100 * _KIB, 1536, 16),
    "sm_87": Limits(163 * _KIB, 164 * _KIB, 1536, 16),
    "sm_89": Limits(99 * _KIB, 100 * _KIB, 1536, 24),
    "sm_90": Limits(227 * _KIB, 228 * _KIB, 2048, 32),
    "sm_100": Limits(227 * _KIB, 228 * _KIB, 2048, 32),
    "sm_103": Limits(227 * _KIB, 228 * _KIB, 2048, 32),
    "sm_110": Limits(227 * _KIB, 228 * _KIB, 1536, 24),
    "sm_120": Limits(99 * _KIB, 100 * _KIB, 1536, 24),
    "sm_121": Limits(99 * _KIB, 100 * _KIB, 1536, 24),
}


def capability(arch: str) -> int:
    """The compute capability as one number: 80 for "sm_80", 90 for "sm_90a"."""
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", arch) if isinstance(arch, str) else None
    if match is None:
        raise ValueError(f"arch must name a GPU architecture such as 'sm_80' or 'sm_90a', not {arch!r}")
    return int(match[1])


def has_clusters(arch: str) -> bool:
    """Whether blocks can run in clusters, and reach each other's shared memory."""
    return capability(arch) >= 90


def limits(arch: str) -> Limits:
    """The limits of `arch`. A suffix, as in "sm_90a", adds instructions and changes no limit."""
    name = f"sm_{capability(arch)}"
    if name not in LIMITS:
        raise ValueError(f"arch {arch!r} is not supported; choose from {', '.join(LIMITS)}")
    return LIMITS[name]


def portable_shared_bytes(arch: str) -> int:
    """The most shared memory that a block may have on every card that runs code for `arch`."""
    own = limits(arch).shared_per_block
    later = (each.shared_per_block for name, each in LIMITS.items() if capability(name) > capability(arch))
    return own if arch[-1].isalpha() else min(own, min(later, default=own))


def _round_up(size: int, unit: int) -> int:
    return max(1, -(-size // unit)) * unit
