"""What plans need to know of the machine."""

from functools import cache
from itertools import count, takewhile
from operator import attrgetter
from typing import Any

import tvm

from tvm_tile import ir
from tvm_tile.engines import ENGINES
from tvm_tile.engines.storage import Shared
from tvm_tile.toolchain.archs import capability, limits, portable_shared_bytes
from tvm_tile.toolchain.driver import arch_of

EXACT_ARCH = "exact_arch"
"""Among a target's keys, it says that the module need not run on later cards."""
# T4, A100, A40, L40 and H100 SXM.
_MULTIPROCESSORS = {75: 40, 80: 108, 86: 84, 89: 142, 90: 132}
_PER_WARP = {"wmma": 3584, "mma": 2048, "wgmma": 4096, "simt": 0}
_BOOKKEEPING = 2048


def multiprocessors(target: Any) -> int:
    """How many SMs the target has: this machine's GPU if it is of that arch, and else a typical card."""
    return _multiprocessors(capability(str(target.arch)))


@cache
def _multiprocessors(arch: int) -> int:
    card = local_card(arch)
    return _MULTIPROCESSORS.get(arch, 132) if card is None else int(card.multi_processor_count)


def local_card(arch: int) -> Any:
    """The first of this machine's GPUs with this compute capability, or None."""
    cards = takewhile(attrgetter("exist"), map(tvm.cuda, count()))
    return next((card for card in cards if capability(arch_of(card)) == arch), None)


def shared_room(target: Any) -> int:
    """The shared memory that a default plan may take. Many later cards have less than an A100 or an H100."""
    arch = str(target.arch)
    return limits(arch).shared_per_block if EXACT_ARCH in target.keys else portable_shared_bytes(arch)


def shared_bytes(engine: str, dtype: str, warps: tuple[int, int], operands: list[tuple[int, int]]) -> int:
    """An upper bound on the shared memory of a kernel that holds operands of these shapes."""
    swizzled = getattr(ENGINES[engine], "swizzled", False)
    tiles = sum(Shared(shape, ir.itemsize(dtype), swizzled).nbytes for shape in operands)
    return tiles + _PER_WARP[engine] * warps[0] * warps[1] + _BOOKKEEPING


def size_or(size: Any, typical: int) -> int:
    """A size if it is known at build time, and else one to plan for."""
    known = ir.constant(size)
    return typical if known is None else known
