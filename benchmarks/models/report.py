"""One row for each case: its outputs are checked, and then it is timed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.cpu.timing import fastest
from tvm_tile.runtime import Runner

Call = Callable[[], Any]
"""Runs a model, and gives one array."""


@dataclass(frozen=True)
class Case:
    name: str
    ours: Call
    peers: Mapping[str, Call]
    goal: str = ""
    reference: Call | None = None
    """Gives the right output. By default the first peer does."""
    tolerance: float = 1e-4
    """The largest error, as a share of the output's largest magnitude."""
    note: str = ""


def print_header(threads: int) -> None:
    print(f"{Runner('cpu').target.attrs['mcpu']}, {threads} threads, PyTorch {torch.__version__}, float32.\n")
    print(
        "| Model | Ours, ms | Peers: ms (their time over ours) | Goal | Error | |\n|---|---|---|---|---|---|"
    )


def print_case(case: Case, rounds: int, threads: int) -> None:
    reference = case.reference or next(iter(case.peers.values()))
    expected, found = (torch.from_dlpack(call()).double() for call in (reference, case.ours))
    error = float((found - expected).abs().max() / expected.abs().max())
    if found.shape != expected.shape or not error <= case.tolerance:
        raise SystemExit(f"{case.name}: the output errs by {error:.2g} of its largest value")
    times = fastest({"ours": case.ours, **case.peers}, rounds, threads)
    ours = times.pop("ours")
    peers = "; ".join(f"{name} {time * 1e3:.4g} ({time / ours:.2f}x)" for name, time in times.items())
    print(
        f"| {case.name} | {ours * 1e3:.4g} | {peers} | {case.goal} | {error:.1g} | {case.note} |", flush=True
    )
