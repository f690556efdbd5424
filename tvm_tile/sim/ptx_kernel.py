"""Launches of PTX kernels."""

import gc
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from math import prod

import numpy as np

from .basic_blocks import Program
from .context import Blocks, current
from .launch import Dim3, Launch
from .limits import check_launch
from .machine import Machine, Setup
from .memory.arrays import Arrays
from .memory.global_memory import GlobalMemory
from .memory.global_races import GlobalRaces
from .parser import Source
from .scalar_types import DTYPES, UNITS, Array
from .scheduler import Scheduler
from .syntax import Variable
from .tensor_map import TensorMap
from .threads import WARP, WARPGROUP, Batch, padded_threads, unravel
from .written_pointers import stored_through

# A batch is large enough to hide Python's cost for each instruction, and small enough to stay in cache.
_BATCH_THREADS = 8192
_BATCH_SHARED_BYTES = 8 << 20
_RESERVED_SHARED = 1024
_REGISTER_FILE = 65536

Argument = Array | TensorMap | int | float | bytes | np.generic | None


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Decoding makes many objects and no garbage. Collections along the way would triple its cost."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Kernel:
    """One decoded kernel."""

    def __init__(self, source: Source, name: str) -> None:
        self.arch = source.arch
        with _collector_paused():
            self.entry = source.entry(name)
            self._program = Program(self.entry)
            self._stored_through = stored_through(self.entry)

    def launch(
        self,
        arrays: Arrays,
        arguments: Sequence[bytes],
        shape: tuple[Dim3, Dim3, Dim3 | None],
        dynamic_shared: int,
        blocks: Blocks | None,
        is_dependent: bool = False,
    ) -> Launch:
        """Run with the given grid, block and cluster. The arguments are the parameters' bytes."""
        entry, (grid, block, cluster) = self.entry, shape
        cluster = cluster or dim3("cluster", entry.directives.get("reqnctapercluster", 1))
        static = sum(v.size for v in entry.variables.values() if v.space == "shared")
        launch = Launch(entry.name, grid, block, cluster, static + dynamic_shared, is_dependent=is_dependent)
        check_launch(launch, self.arch, entry.directives, static)
        clusters = _chosen_clusters(launch, blocks)
        launch.blocks_run = len(clusters) * prod(cluster)
        setup = self._set_up(arrays, arguments, launch, dynamic_shared)
        unit = WARPGROUP if setup.features & {"wgmma", "setmaxnreg"} else WARP
        fitting = min(
            _BATCH_THREADS // padded_threads(block, unit), _BATCH_SHARED_BYTES // (launch.shared_bytes + 1)
        )
        batches = -(-len(clusters) // max(fitting // prod(cluster), 1))
        with np.errstate(all="ignore"):
            for i in range(batches):
                part = clusters[i * len(clusters) // batches : (i + 1) * len(clusters) // batches]
                Scheduler(self._program, Machine(Batch(launch, np.array(part), unit), setup)).run()
        if simulation := current():
            simulation.launches.append(launch)
        return launch

    def _set_up(self, arrays: Arrays, arguments: Sequence[bytes], launch: Launch, dynamic: int) -> Setup:
        entry = self.entry
        symbols = {
            p.name: arrays.constant(p.name, x) for p, x in zip(entry.parameters, arguments, strict=True)
        }
        spans: list[tuple[int, int]] = []
        local_size, shared_top = 0, _RESERVED_SHARED
        for variable in entry.variables.values():
            if variable.space == "local":
                symbols[variable.name] = _round_up(local_size, variable.alignment)
                local_size = symbols[variable.name] + variable.size
            elif variable.space != "shared":
                writable = variable.space == "global"
                symbols[variable.name] = arrays.constant(variable.name, _content(variable), writable=writable)
            elif not variable.external:
                start = symbols[variable.name] = _round_up(shared_top, variable.alignment)
                spans.append((start, start + variable.size))
                # A gap catches overruns. At this size, what follows is aligned as badly as on hardware.
                shared_top = start + variable.size + 1024
        external = [v for v in entry.variables.values() if v.space == "shared" and v.external]
        if external:
            start = _round_up(shared_top, max(16, *(variable.alignment for variable in external)))
            symbols |= {variable.name: start for variable in external}
            spans.append((start, start + dynamic))
        threads = padded_threads(launch.block, WARP) * entry.directives.get("minnctapersm", (1,))[0]
        registers = entry.directives.get("maxnreg", (min(256, _REGISTER_FILE // threads // 8 * 8),))[0]
        if self._stored_through is None:
            written = set(arrays.regions.values())
        else:
            names = self._stored_through & symbols.keys()
            written = {region for name in names for region in arrays.reached_from(symbols[name])}
        memory = GlobalMemory(arrays, launch, GlobalRaces(launch, launch.blocks_run, written))
        features = self._program.facts.features
        return Setup(entry.register_count, features, symbols, spans, local_size, registers, memory)


@lru_cache(maxsize=12)
def parsed(ptx: str) -> Source:
    return Source(ptx)


@lru_cache(maxsize=12)
def decoded(ptx: str, name: str) -> Kernel:
    source = parsed(ptx)
    if name not in source.kernels:
        raise ValueError(f"ptx has no kernel {name!r}; it has {source.kernels}")
    return Kernel(source, name)


def launch_ptx(
    ptx: str,
    arguments: Sequence[Argument],
    *,
    grid: int | Sequence[int] = 1,
    block: int | Sequence[int],
    shared_bytes: int = 0,
    cluster: int | Sequence[int] | None = None,
    kernel: str | None = None,
    blocks: Blocks | None = None,
) -> Launch:
    """Run one kernel of a PTX module. `shared_bytes` is its dynamic shared memory.

    An array is passed as its address and None as a null pointer. A Python number takes the size of its
    parameter, and a NumPy scalar keeps its own. `kernel` is needed only if the module has several.
    """
    names = parsed(ptx).kernels
    if kernel is None and len(names) != 1:
        raise ValueError(f"kernel must name one of {names}")
    chosen = decoded(ptx, kernel or names[0])
    parameters = chosen.entry.parameters
    if len(arguments) != len(parameters):
        raise TypeError(f"{chosen.entry.name} takes {len(parameters)} arguments, not {len(arguments)}")
    if shared_bytes < 0:
        raise ValueError(f"shared_bytes must not be negative, and is {shared_bytes}")
    arrays = Arrays()
    packed = [pack(f"arg{i}", x, parameters[i], arrays) for i, x in enumerate(arguments)]
    shape = dim3("grid", grid), dim3("block", block), None if cluster is None else dim3("cluster", cluster)
    return chosen.launch(arrays, packed, shape, shared_bytes, blocks_in_force(blocks))


def blocks_in_force(own: Blocks | None) -> Blocks | None:
    simulation = current()
    return simulation.blocks if own is None and simulation else own


def pack(name: str, value: Argument, parameter: Variable, arrays: Arrays) -> bytes:
    """An argument as the bytes of its parameter."""
    size = parameter.size
    if isinstance(value, TensorMap):
        data = value.encode(arrays.map(name, value.array))
    elif isinstance(value, np.ndarray):
        data = arrays.map(name, value).to_bytes(8, "little")
    elif isinstance(value, float) or (isinstance(value, int) and parameter.type.startswith("f")):
        if size not in (2, 4, 8) or parameter.type.startswith("s"):
            raise TypeError(f"{name} is a float, and its parameter is .{parameter.type} of {size} bytes")
        data = np.array(value, f"f{size}").tobytes()
    elif isinstance(value, bytes | np.generic):
        data = value if isinstance(value, bytes) else value.tobytes()
    elif isinstance(value, int | None):
        if not -(1 << 8 * size - 1) <= (value or 0) < 1 << 8 * size:
            raise ValueError(f"{name} is {value}, which does not fit its parameter of {size} bytes")
        data = ((value or 0) % (1 << 8 * size)).to_bytes(size, "little")
    else:
        raise TypeError(f"{name} must be a NumPy array, a number or a TensorMap, not {type(value).__name__}")
    if len(data) != size:
        raise TypeError(f"{name} has {len(data)} bytes, and its parameter has {size}")
    return data


def dim3(name: str, shape: int | Sequence[int]) -> Dim3:
    extents = [operator.index(n) for n in (shape if isinstance(shape, Sequence) else [shape])]
    if not 1 <= len(extents) <= 3:
        raise ValueError(f"{name} must have one to three extents, not {shape}")
    x, y, z = [*extents, 1, 1][:3]
    return x, y, z


def _chosen_clusters(launch: Launch, blocks: Blocks | None) -> Sequence[int]:
    """Blocks outside the grid are passed over, since one choice serves all of a module's launches."""
    grid, cluster = np.array(launch.grid), np.array(launch.cluster)
    total = prod(launch.grid)
    if blocks is None:
        return range(total // prod(launch.cluster))
    chosen = set()
    for block in blocks(launch.grid) if callable(blocks) else blocks:
        if isinstance(block, Sequence):
            index = np.array(block)
            if index.shape != (3,):
                raise ValueError(f"blocks must hold numbers or (x, y, z) indices, not {block}")
        elif -total <= operator.index(block) < total:
            index = np.array(unravel(np.array(block % total), launch.grid))
        else:
            continue
        if ((-grid <= index) & (index < grid)).all():
            (x, y, z), (width, height, _) = index % grid // cluster, grid // cluster
            chosen.add(int((z * height + y) * width + x))
    return sorted(chosen)


def _content(variable: Variable) -> bytes:
    dtype = DTYPES[variable.type]
    values = [
        np.array(x, dtype)
        if isinstance(x, float)
        else np.array(x % (1 << 8 * dtype.itemsize), UNITS[dtype.itemsize])
        for x in variable.initial
    ]
    return b"".join(value.tobytes() for value in values).ljust(variable.size, b"\0")


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
