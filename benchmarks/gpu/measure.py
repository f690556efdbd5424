"""What a worker does with one case: compile its contenders, check their results, and time them."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tvm_tile as tt
from tests.tolerance import assert_close, least_size
from tvm_tile.tuning.workers import summary

from . import timing
from .cases import Case, all_cases
from .goals import COPY, OURS, Row
from .search import Search

SIMULATED_ARCH = "sm_90a"
PEER_ERROR = 0.5
"""A peer need only compute the same thing. Our tolerance could drop the fastest, or one that sums in f16."""


def warm(device: str, title: str) -> None:
    """Compile everything that `measure` will call."""
    case = all_cases(device)[title]
    inputs = case.inputs()
    for name, contender in case.contenders.items():
        with _noting({}, name), running(device):
            contender(*inputs)()
    del inputs
    torch.cuda.empty_cache()


def measure(device: str, title: str) -> Row:
    case = all_cases(device)[title]
    errors: dict[str, str] = {}
    with running(device):
        on_host = case.on_host or device != "cuda"
        sets = timing.input_sets(case.inputs, on_host)
        winners = {}
        for name, search in case.contenders.items():
            if isinstance(search, Search):
                with _noting(errors, name):
                    winners[name] = search.fastest(sets, on_host)
                    case = case.beside({name: search.candidates[winners[name]]})
        peer_errors = check(case, sets[0], errors)
        right = {name: each for name, each in case.contenders.items() if name not in errors}
        calls = {name: [contender(*inputs) for inputs in sets] for name, contender in right.items()}
        samples = timing.SAMPLES if device == "cuda" else 1
        seconds = timing.medians(calls, on_host, samples)
    del sets, calls
    torch.cuda.empty_cache()
    return {"seconds": seconds, "errors": errors, "relative errors of peers": peer_errors, "tiles": winners}


def check(case: Case, inputs: Sequence[Tensor], errors: dict[str, str]) -> dict[str, float]:
    """Note in `errors` each contender that fails or is wrong. The result has each peer's relative error."""
    found = {}
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    exact = _parts(case.reference(*wide))
    of_peers = (_parts(case.mean(*wide)) if case.mean else exact)[0].double()
    del wide
    plain = _parts(case.reference(*inputs))
    kept = []  # If a result were freed, the next contender could be given its memory with the answer in it.
    sizes = [case.sizes(exact[0]) if case.sizes else None, None]  # Only a first result has them.
    for name, contender in case.contenders.items():
        if name in errors:
            continue
        with _noting(errors, name):
            call = contender(*inputs)
            with _poisoning() if name.startswith(OURS) else nullcontext():
                result = _parts(call())
            kept.append(result)
            timing.synchronize()
            if name.startswith(OURS):
                for each in zip(result, exact, plain, sizes, strict=False):
                    assert_within_tolerance(*each)
            elif name != COPY:
                assert result[0].shape == exact[0].shape, f"its shape is {tuple(result[0].shape)}"
                error = float(torch.dist(result[0].double(), of_peers) / of_peers.norm())
                assert error <= PEER_ERROR, f"its relative error is {error:.3g}"
                found[name] = error
    return found


def assert_within_tolerance(
    result: Tensor, exact: Tensor, plain: Tensor, sizes: Tensor | None = None
) -> None:
    """The tests' tolerance. Only the few elements that decide it are brought to the host."""
    assert result.shape == exact.shape, f"the shape is {tuple(result.shape)}, not {tuple(exact.shape)}"
    dtype = np.dtype(str(result.dtype).removeprefix("torch."))
    result, exact, plain = result.double(), exact.double(), plain.double()
    arrays = [result, exact, plain]
    errors = [(result - exact).abs(), (plain - exact).abs()]
    if sizes is not None:
        sizes = sizes.clamp(min=least_size(dtype)).expand_as(exact)
        arrays.append(sizes)
        errors += [each / sizes for each in errors]
    # argmax takes NaN as the largest.
    deciding = torch.stack([each.argmax() for each in (*errors, exact.abs())])
    got, *references = (each.flatten()[deciding].cpu().numpy() for each in arrays)
    assert_close(got.astype(dtype), *references)


def _parts(result: Any) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)


def running(device: str) -> AbstractContextManager[Any]:
    return nullcontext() if device == "cuda" else tt.simulate(SIMULATED_ARCH)


@contextmanager
def _poisoning() -> Iterator[None]:
    """In this mode, torch fills each empty tensor with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def _noting(errors: dict[str, str], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        errors[name] = summary(error)
    try:
        timing.synchronize()
    except RuntimeError as error:  # Nothing more can run in this process.
        raise RuntimeError(f"{name}: {error}") from None
