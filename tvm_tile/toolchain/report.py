"""What a module's CUDA kernels cost: registers, memory, occupancy and the main loop's instructions."""

import html
import re
from dataclasses import dataclass, field
from typing import Any

from .archs import WARP_SIZE, limits
from .launch_sizes import UNKNOWN, LaunchSizes
from .modules import cuda_arch, cuda_launch_sizes, cuda_source
from .nvrtc import compile_cuda
from .sass import Code, Mix, disassemble

_MIX_ROWS = 12


@dataclass(frozen=True)
class KernelReport:
    """One kernel. A value is None where it depends on sizes that are only known at run time."""

    name: str
    arch: str
    registers: int
    """For each thread."""
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int
    static_shared_bytes: int
    dynamic_shared_bytes: int | None
    threads: int | None
    """In each block."""
    warnings: tuple[str, ...]
    """What ptxas warns of, with its notes on lost performance."""
    code: Code = field(repr=False)

    @property
    def spill_bytes(self) -> int:
        """Spill stores and loads together."""
        return self.spill_store_bytes + self.spill_load_bytes

    @property
    def shared_bytes(self) -> int | None:
        """Static and dynamic shared memory together."""
        dynamic = self.dynamic_shared_bytes
        return None if dynamic is None else self.static_shared_bytes + dynamic

    @property
    def blocks_per_sm(self) -> int | None:
        """How many blocks a multiprocessor runs at once; 0 if the kernel is too large to launch."""
        if self.threads is None or self.shared_bytes is None:
            return None
        return limits(self.arch).resident_blocks(self.threads, self.registers, self.shared_bytes)

    @property
    def occupancy(self) -> float | None:
        """The fraction of a multiprocessor's warp slots that those blocks fill."""
        if self.threads is None or self.blocks_per_sm is None:
            return None
        warps = -(-self.threads // WARP_SIZE)
        return self.blocks_per_sm * warps * WARP_SIZE / limits(self.arch).threads_per_sm

    @property
    def loop(self) -> Mix:
        """The main loop's instruction counts, such as `loop["HMMA"]`."""
        return self.code.loop

    @property
    def loop_size(self) -> int:
        """The number of instructions in the main loop."""
        return self.loop.size

    @property
    def mix(self) -> Mix:
        """The whole kernel's instruction counts."""
        return self.code.mix

    @property
    def sass(self) -> str:
        """The disassembly."""
        return str(self.code)


@dataclass(frozen=True)
class Report:
    """The kernels of a module, in the order of its source. Prints as a table with a column for each."""

    arch: str
    kernels: tuple[KernelReport, ...]

    def __str__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        lines.insert(1, "  ".join("-" * width for width in widths))
        return "\n".join(lines + self._warnings())

    __repr__ = __str__

    def markdown(self) -> str:
        """The table in Markdown."""
        head, *rows = self._rows()
        rows = [[f"`{cell}`" for cell in head], ["---"] + ["---:"] * len(self.kernels), *rows]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join([table, *(f"`{warning}`" for warning in self._warnings())])

    _repr_markdown_ = markdown

    def _repr_html_(self) -> str:
        def line(tag: str, row: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"

        head, *rows = self._rows()
        table = f"<table>{line('th', head)}{''.join(line('td', row) for row in rows)}</table>"
        return table + "".join(f"<p>{html.escape(warning)}</p>" for warning in self._warnings())

    def _rows(self) -> list[list[str]]:
        columns = [_summary(kernel) for kernel in self.kernels]
        rows = [[self.arch, *(kernel.name for kernel in self.kernels)]]
        rows += [[label, *(_cell(column[label]) for column in columns)] for label in columns[0]]
        # Tensor-core instructions are few, and always worth a row.
        mix = Mix(each for kernel in self.kernels for each in kernel.loop.instructions)
        shown = sorted(mix, key=lambda opcode: not opcode.endswith("MMA"))[:_MIX_ROWS]
        rows += [[f"  {opcode}", *(_cell(k.loop[opcode]) for k in self.kernels)] for opcode in shown]
        if len(mix) > len(shown):
            others = [k.loop_size - sum(k.loop[opcode] for opcode in shown) for k in self.kernels]
            rows.append(["  others", *map(_cell, others)])
        return rows

    def _warnings(self) -> list[str]:
        return [f"{kernel.name}: {warning}" for kernel in self.kernels for warning in kernel.warnings]


def report(module: Any, arch: str | None = None) -> Report:
    """Compile the CUDA kernels of a module from `tvm.build` or `tvm.compile`, and describe them.

    It needs no GPU. `arch` defaults to the architecture that the module was built for.
    """
    source = cuda_source(module)
    arch = cuda_arch(module) if arch is None else arch
    limits(arch)  # Refuse an unknown architecture before compiling for it.
    compiled = compile_cuda(source, arch)
    code, launches = disassemble(compiled.cubin), cuda_launch_sizes(module)
    names = re.findall(r"\.entry (\w+)", compiled.ptx)
    if not names:
        raise ValueError("this module's CUDA source has no kernel")
    kernels = [_kernel(name, arch, compiled.log, code[name], launches.get(name, UNKNOWN)) for name in names]
    return Report(arch, tuple(kernels))


def ptxas_warnings(log: str, kernel: str) -> tuple[str, ...]:
    """The warnings in a compile log that are about `kernel`, or about no kernel in particular."""
    kernels = set(re.findall(r"Compiling entry function '(\w+)'", log))
    warnings = re.findall(r"(?m)^ptxas\b.*?(?:warning\s*:|info\s*:(?= \(C\d+\)))\s*(.*)", log)
    named = [(text, kernels.intersection(re.findall(r"\w+", text))) for text in warnings]
    return tuple(dict.fromkeys(text for text, names in named if kernel in names or not names))


def _kernel(name: str, arch: str, log: str, code: Code, launch: LaunchSizes) -> KernelReport:
    section = log.partition(f"Function properties for {name}\n")[2].partition("Compiling entry")[0]
    if " registers" not in section:  # Zeros would pass for a kernel that spills nothing.
        raise RuntimeError(f"ptxas did not describe {name}. Its log is: {log!r}")

    def number(unit: str) -> int:
        found = re.search(rf"(\d+) {unit}", section)
        return int(found[1]) if found else 0  # ptxas leaves out what a kernel does not use.

    return KernelReport(
        name=name,
        arch=arch,
        registers=number("registers"),
        spill_store_bytes=number("bytes spill stores"),
        spill_load_bytes=number("bytes spill loads"),
        stack_bytes=number("bytes stack frame"),
        static_shared_bytes=number("bytes smem"),
        dynamic_shared_bytes=launch.dynamic_shared_bytes,
        threads=launch.threads,
        warnings=ptxas_warnings(log, name),
        code=code,
    )


def _summary(kernel: KernelReport) -> dict[str, float | None]:
    return {
        "threads per block": kernel.threads,
        "registers per thread": kernel.registers,
        "spill bytes": kernel.spill_bytes,
        "stack bytes": kernel.stack_bytes,
        "static shared bytes": kernel.static_shared_bytes,
        "dynamic shared bytes": kernel.dynamic_shared_bytes,
        "blocks per SM": kernel.blocks_per_sm,
        "occupancy": kernel.occupancy,
        "instructions": kernel.mix.size,
        "in the main loop": kernel.loop_size,
    }


def _cell(value: float | None) -> str:
    if value is None:
        return "unknown"
    return f"{value:.0%}" if isinstance(value, float) else f"{value:,}"
