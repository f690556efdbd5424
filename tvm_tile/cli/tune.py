"""Find an op's fastest plan at given shapes, and store it for later calls."""

from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np

from tvm_tile.tuning import Tuner

from . import workload


def main(args: Namespace) -> int:
    op = workload.array_function(args)
    if op is None:
        raise ValueError("only array ops have plans to tune: name one, such as matmul, and its shapes")
    positional, options = workload.op_arguments(args, op)
    random = np.random.default_rng(0)
    call = partial(
        op,
        *(_filled(each, random) for each in positional),
        **{name: _filled(each, random) for name, each in options.items()},
    )
    # A remote GPU says what it is.
    target = workload.target_of(args) if args.arch or args.target or not args.remote else None
    with Tuner(target=target, remote=args.remote, folder=args.folder, workers=args.workers) as tuner:
        try:
            print(tuner.tune(call, trials=args.trials))
        except RuntimeError as error:
            raise ValueError(error) from None
    return 0


def _filled(value: Any, random: np.random.Generator) -> Any:
    """An array that has only a shape and a dtype, with random elements."""
    if not isinstance(value, np.ndarray):
        return value
    if "float" in value.dtype.name:
        return np.asarray(random.standard_normal(value.shape, np.float32), value.dtype)
    return np.asarray(random.integers(0, 2 if value.dtype == bool else 128, value.shape), value.dtype)
