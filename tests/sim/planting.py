"""Plants bugs in PTX, one at a time."""

import re
from collections.abc import Callable, Iterator

from tvm_tile import sim

_SYNCHRONISATION = re.compile(
    r"\b(?:bar\.|barrier\.|fence\.proxy|wgmma\.(?:fence|commit|wait)|cp\.async\.(?:bulk\.)?(?:commit|wait)"
    r"|mbarrier\.(?:arrive|try_wait)|griddepcontrol\.wait)[^;]*;"
)
_ADDRESS = re.compile(
    r"\b(?:ld|st|cp\.async|ldmatrix|stmatrix|wmma\.load|wmma\.store)\.[^\s;]*\s[^;\[]*\[[^\],]*(?=[\],])"
)


def _name(ptx: str, found: re.Match[str]) -> str:
    return f"{found[0].split()[0].rstrip(';')}:{ptx.count(chr(10), 0, found.start()) + 1}"


def only_kernels(ptx: str, names: set[str]) -> str:
    head, *kernels = re.split(r"(?=\.visible \.entry )", ptx)
    return head + "".join(text for text in kernels if text.split()[2].rstrip("(") in names)


def main_loop(ptx: str) -> range:
    """The lines of the shortest loop that holds a matrix product."""
    lines = ["", *ptx.split("\n")]
    labels = {line.rstrip(":"): i for i, line in enumerate(lines) if line.endswith(":")}
    jumps = [(i, found[1]) for i, line in enumerate(lines) if (found := re.search(r"bra\S*\s+(\$\w+)", line))]
    loops = [range(labels[label], i) for i, label in jumps]
    return min(
        (loop for loop in loops if any(re.search(r"mma(_async)?\.sync", lines[i]) for i in loop)), key=len
    )


def with_odd_parity(ptx: str, line: int) -> str:
    """The PTX with the mbarrier wait on `line` made one that a new barrier passes at once."""
    lines = ptx.split("\n")
    lines[line - 1] = re.sub(r"\],[^;]*;", "], 1;", lines[line - 1])
    return "\n".join(lines)


def dropped(ptx: str) -> Iterator[tuple[str, str]]:
    """The PTX without each barrier, wait, commit, arrival and fence in turn, named "opcode:line"."""
    for found in _SYNCHRONISATION.finditer(ptx):
        # A wait that is dropped succeeds at once. Anything else may be guarded, so it becomes a no-op.
        passes = "try_wait" in found[0]
        stand_in = f"mov.pred {found[0].split()[1]} 1;" if passes else "pmevent 0;"
        yield _name(ptx, found), ptx[: found.start()] + stand_in + ptx[found.end() :]


def shifted(ptx: str, offset: int) -> Iterator[tuple[str, str]]:
    """The PTX with an address moved by `offset` bytes, for the first instruction of each opcode."""
    seen = set()
    for found in _ADDRESS.finditer(ptx):
        opcode = found[0].split()[0]
        if opcode not in seen and not re.search(r"\.param|\.prefetch", opcode):  # A prefetch is only a hint.
            seen.add(opcode)
            yield _name(ptx, found), f"{ptx[: found.end()]}+{offset}{ptx[found.end() :]}"


def verdicts(bugs: Iterator[tuple[str, str]], is_right: Callable[[str], bool]) -> dict[str, str]:
    """For each bug: the kind of error raised, "wrong result" or "passes"."""
    found = {}
    for name, ptx in bugs:
        try:
            found[name] = "passes" if is_right(ptx) else "wrong result"
        except sim.KernelError as error:
            found[name] = error.kind
    return found
