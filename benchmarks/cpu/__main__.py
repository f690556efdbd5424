"""Print a table of times for each suite, and how it stands against its goal."""

import argparse
import os

from . import environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("suites", nargs="*", help="the suites to run (default: all)")
    parser.add_argument("--manual", action="store_true", help="by default, only the suites of docs/cpu.md")
    parser.add_argument("-k", "--match", default="", metavar="REGEX", help="run only cases with such a name")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for every library")
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2")
    parser.add_argument(
        "--rounds", type=int, default=3, help="bursts for each library; 0 only checks results"
    )
    parser.add_argument("--samples", type=int, default=30, help="cases in each sweep (default: 30)")
    parser.add_argument("--seed", type=int, help="repeat an earlier sweep (default: a fresh seed)")
    args = parser.parse_args()
    if args.rounds < 0 or min(args.threads, args.samples) < 1:
        parser.error("rounds must not be negative, and threads and samples must be at least 1")

    # Every library reads its settings as it loads.
    environment.use_threads(args.threads)
    if args.avx2:
        environment.hold_to_avx2()
    from . import report, suites

    known = suites.every_suite(args.seed, args.samples)
    if set(args.suites) - set(known):
        parser.error(f"suites must be among {', '.join(known)}")
    report.print_machine(args.threads, args.avx2)
    ratios = {
        title: report.print_suite(title, known[title], args.match, args.rounds, args.threads)
        for title in args.suites or (suites.IN_THE_MANUAL if args.manual else known)
    }
    if len(measured := {title: found for title, found in ratios.items() if found}) > 1:
        report.print_summary(measured, known)


if __name__ == "__main__":
    main()
