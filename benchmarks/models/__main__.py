"""Check each model's outputs, and time it beside its peers on the same threads. It downloads the models."""

import argparse
import os

from benchmarks.cpu import environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("models", nargs="*", help="the models to run (default: all)")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for every library")
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2")
    parser.add_argument("--rounds", type=int, default=7, help="bursts for each library")
    args = parser.parse_args()
    if min(args.threads, args.rounds) < 1:
        parser.error("threads and rounds must be at least 1")

    # Every library reads its settings as it loads.
    environment.use_threads(args.threads)
    if args.avx2:
        environment.hold_to_avx2()
    import torch

    from . import decoder, encoders, language, report

    known = encoders.MODELS | language.MODELS | decoder.MODELS
    if set(args.models) - set(known):
        parser.error(f"models must be among {', '.join(known)}")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    report.print_header(args.threads)
    for name in args.models or known:
        for case in known[name]():
            report.print_case(case, args.rounds, args.threads)


if __name__ == "__main__":
    main()
