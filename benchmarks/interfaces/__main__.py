"""Print PyTorch's time for each feature, and that time over ours through each interface."""

import argparse
from typing import Any

import torch
import tvm

from benchmarks.cpu.timing import fastest
from tvm_tile import thread_pool

from .features import FEATURES
from .routes import ROUTES, eager


def _first(result: Any) -> torch.Tensor:
    return torch.from_dlpack(result[0] if isinstance(result, tuple) else result)


def row(name: str, size: tuple[int, int], rounds: int) -> str:
    torch.manual_seed(0)
    call = FEATURES[name][0](*size)
    made = {route: make(call, size[0]) for route, make in ROUTES.items()}
    ours = {route: ready for route, ready in made.items() if ready}
    expected = _first(eager(call)())
    # A guard against timing the wrong thing. The tests hold results to a far tighter bound.
    bound = expected.double().abs().max().item() * (2e-2 if expected.dtype == torch.bfloat16 else 1e-4)
    for ready in ours.values():
        torch.testing.assert_close(_first(ready()), expected, rtol=0, atol=bound)
    times = fastest({"PyTorch": eager(call), **ours}, rounds, torch.get_num_threads())
    ratios = [f"{times['PyTorch'] / times[route]:.2f}" if route in times else "" for route in ROUTES]
    return f"| {name} | {size[0]}, {size[1]} | {times['PyTorch'] * 1e3:.3g} | {' | '.join(ratios)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the features whose names hold one of these")
    parser.add_argument("--rounds", type=int, default=3, help="bursts for each interface (default: 3)")
    args = parser.parse_args()
    names = [name for name in FEATURES if any(word in name for word in args.words or [""])]
    if args.rounds < 1 or not names:
        parser.error(f"rounds must be at least 1, and words from {'; '.join(FEATURES)}")
    torch.set_num_threads(thread_pool.size())
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    print(f"{cpu}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}.\n")
    print(f"| Feature | Length, width | PyTorch, ms | {' | '.join(ROUTES)} |\n|{'---|' * (3 + len(ROUTES))}")
    for name in names:
        for size in FEATURES[name][1:]:
            print(row(name, size, args.rounds), flush=True)


if __name__ == "__main__":
    main()
