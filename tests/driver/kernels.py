"""Modules, tensor maps and launches. NVIDIA's cuobjdump reads the images, and the simulator runs them."""

import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

from .errors import Code, Refusal, require

FATBIN = (0xBA55ED50).to_bytes(4, "little")
STATIC_SHARED = 48 * 1024
# The driver's CUtensorMapDataType, as the simulator names each.
_MAP_TYPES = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32", "f32", "f32"]
_TFLOAT32 = 11


def _dump(image, *options):
    from tvm_tile.toolchain.wheels import wheel_path

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "image").write_bytes(image)
        command = [wheel_path("nvidia-cuda-cuobjdump", "bin/cuobjdump"), *options, "image"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    require(done.returncode == 0, Code.INVALID_IMAGE, done.stderr)
    return done.stdout


def _runs(arch, capability, *, is_ptx):
    number, suffix = re.fullmatch(r"sm_(\d+)([af]?)", arch).groups()
    if suffix == "a":
        return int(number) == capability
    is_family = int(number) // 10 == capability // 10
    return int(number) <= capability and (is_family or (is_ptx and not suffix))


class Module:
    def __init__(self, image, device, card):
        self.device, self.card, self.is_loaded = device, card, True
        self._usage, listing = _dump(image, "-res-usage"), _dump(image, "-ptx")
        self.ptx = listing[listing.index(".version") :]
        machine_code = re.search(r"Fatbin elf code:\s+=+\s+arch = (\w+)", self._usage)[1]
        self.arch = re.search(r"\.target (\w+)", self.ptx)[1]
        self.is_jit = not _runs(machine_code, card.capability, is_ptx=False)
        is_usable = not self.is_jit or _runs(self.arch, card.capability, is_ptx=True)
        require(is_usable, Code.NO_BINARY_FOR_GPU, f"{self.arch} code does not run on sm_{card.capability}")

    def function(self, name):
        usage = re.search(rf"Function {name}:\s+REG:(\d+) .*?SHARED:(\d+)", self._usage)
        require(usage, Code.NOT_FOUND, f"there is no kernel {name}")
        # From sm_90 on, the figure includes the kilobyte that the driver keeps for itself.
        reserved = 1024 if int(re.search(r"\d+", self.arch)[0]) >= 90 else 0
        static = max(int(usage[2]) - reserved, 0)
        return Function(self, name, int(usage[1]), static, STATIC_SHARED - static)


@dataclass
class Function:
    module: Module
    name: str
    registers: int
    static_shared: int
    most_dynamic_shared: int
    largest_cluster: int = 8

    @property
    def kernel(self):
        from tvm_tile.sim.ptx_kernel import decoded

        return decoded(self.module.ptx, self.name)

    def allow_shared(self, size):
        most = self.module.card.shared_per_block
        require(self.static_shared + size <= most, Code.INVALID_VALUE, f"{size} shared bytes exceed {most}")
        self.most_dynamic_shared = size

    def check(self, grid, block, cluster, shared):
        def within(extents, limits):
            return all(0 < extent <= limit for extent, limit in zip(extents, limits, strict=True))

        require(within(grid, (2**31 - 1, 65535, 65535)), Code.INVALID_VALUE, f"the grid is {grid}")
        bound = prod(self.kernel.entry.directives.get("maxntid", (1024,)))
        fits = within(block, (1024, 1024, 64)) and prod(block) <= bound
        require(fits, Code.INVALID_VALUE, f"the block is {block}")
        # Each quarter of a multiprocessor has 16384 registers, which a thread takes eight at a time.
        taken = -(-prod(block) // 128) * 32 * -(-self.registers // 8) * 8
        require(
            taken <= 16384, Code.LAUNCH_OUT_OF_RESOURCES, f"{block} threads of {self.registers} registers"
        )
        allowed = self.most_dynamic_shared
        require(shared <= allowed, Code.INVALID_VALUE, f"{shared} shared bytes, where {allowed} are allowed")
        if cluster:
            divides = all(extent % size == 0 for extent, size in zip(grid, cluster, strict=True))
            is_valid = self.module.card.capability >= 90 and prod(cluster) <= self.largest_cluster and divides
            require(is_valid, Code.INVALID_CLUSTER_SIZE, f"clusters of {cluster} in a grid of {grid}")

    def run(self, memory, stream, arguments, shape, shared):
        from tvm_tile.sim import KernelError, tensor_map
        from tvm_tile.sim.memory.arrays import Arrays

        require(self.module.is_loaded, Code.ILLEGAL_ADDRESS, f"the module of {self.name} has been unloaded")
        arrays, before = Arrays(), {}

        def simulated(address):
            holder = memory.holder(address)
            if holder is None:
                return address
            require(holder.device == stream.device, Code.ILLEGAL_ADDRESS, f"{address:#x} is another device's")
            holder.use(stream, writes=False)
            before[holder] = holder.data.copy()
            return arrays.map(f"{holder.address:#x}", holder.data) + address - holder.address

        def translated(data):
            if len(data) == tensor_map.SIZE:
                descriptor = tensor_map.decode(data)
                return replace(descriptor, address=simulated(descriptor.address)).encode()
            return simulated(int.from_bytes(data, "little")).to_bytes(8, "little") if len(data) == 8 else data

        try:
            self.kernel.launch(arrays, list(map(translated, arguments)), shape, shared, None)
        except KernelError as error:
            raise Refusal(Code.ILLEGAL_ADDRESS, str(error)) from None
        for holder, data in before.items():
            if data.tobytes() != holder.data.tobytes():
                holder.use(stream, writes=True)


def encode_map(dtype, address, shape, strides, box, steps, swizzle, nan_fill):
    """The simulator's form of a tensor map. Making it checks the limits that `cuda.h` gives."""
    from tvm_tile.sim import KernelError
    from tvm_tile.sim.tensor_map import Descriptor

    span, rounds = (0, 32, 64, 128)[swizzle], dtype == _TFLOAT32
    descriptor = Descriptor(_MAP_TYPES[dtype], address, shape, strides, box, steps, span, nan_fill, rounds)
    try:
        return descriptor.encode(), descriptor.item_size
    except KernelError as error:
        raise Refusal(Code.INVALID_VALUE, str(error)) from None
