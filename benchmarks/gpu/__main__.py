"""Check the kernels on this machine's GPU, time them beside their peers, and tune them."""

import argparse
import os
import platform
import time
import traceback
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
import triton
import tvm

from tests.hardware import is_stand_in
from tvm_tile.toolchain.driver import driver_version, gpu_arch, why_no_gpu
from tvm_tile.tuning.workers import summary

from . import report
from .parts import agreement, plans, sanitizer, speed, streams, tests, tuning
from .session import Session

# In order, each with its share of the time. What one leaves goes to the later ones.
PARTS = {
    "agreement": (agreement.run, 7),
    "streams": (streams.run, 2),
    "speed": (speed.run, 40),
    "plans": (plans.run, 15),
    "sanitizer": (sanitizer.run, 10),
    "tests": (tests.run, 16),
    "tuning": (tuning.run, 10),
}
_MARGIN = 30  # Seconds for the imports before the clock starts, and for stopping.


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder for the results")
    add("--part", action="append", choices=list(PARTS), help="run only this part; may be repeated")
    add(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="only rows whose name has this; may be repeated",
    )
    add("--minutes", type=float, default=8, help="the time for the whole run (default: %(default)s)")
    add(
        "--jobs",
        type=int,
        default=len(os.sched_getaffinity(0)),
        help="processes (default: one for each core)",
    )
    add("--simulate", action="store_true", help="rehearse at tiny sizes without a GPU; it measures no speed")
    args = parser.parse_args(argv)
    if args.jobs < 1 or not args.minutes * 60 > _MARGIN:
        parser.error(f"--jobs must be at least 1, and --minutes more than {_MARGIN / 60}")
    on_stand_in = is_stand_in()
    if not args.simulate and not (gpu_arch() and (on_stand_in or torch.cuda.is_available())):
        reason = why_no_gpu() or "PyTorch and TVM must both see a GPU"
        parser.error(f"{reason}. To rehearse without one, pass --simulate")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: {error}")

    end = time.monotonic() + args.minutes * 60 - _MARGIN
    # Workers inherit these. There is already one worker for each core.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1", PYTHONUNBUFFERED="1")
    parts = {name: part for name, part in PARTS.items() if name in (args.part or PARTS)}
    results: dict[str, Any] = {
        "format": 1,
        "rehearsal": args.simulate or on_stand_in,
        "stand-in": on_stand_in,
    }
    results["machine"] = _machine(args.simulate and not on_stand_in)
    with (args.out / "log.txt").open("a") as log:
        session = Session(
            args.out, log, results, args.simulate, args.jobs, args.only, on_stand_in=on_stand_in
        )
        for n, (name, (run, share)) in enumerate(parts.items()):
            caveat = " (a rehearsal, not speed)" if session.is_rehearsal else ""
            print(f"== {name}{caveat}", flush=True)
            later = sum(each for _, each in list(parts.values())[n:])
            session.deadline = time.monotonic() + (end - time.monotonic()) * share / later
            try:
                run(session)
            except Exception as error:  # The other parts are still worth the device's time.
                traceback.print_exc()
                broken = {"name": name, "status": f"{report.FAILED}: {summary(error)}"}
                results.setdefault("harness", []).append(broken)
        session.save()
        for worker in session.workers:
            worker.stop()
    print(f"\n{report.summary(results)}\n\nAll results are in {args.out}")
    if not any(results.get(part) for part in report.PARTS):
        parser.error("no row has that text in its name")
    return 1 if report.failures(results) else 0


def _machine(simulate: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {"device": "the simulator"}
    if not simulate:
        card = tvm.cuda()
        facts = {"device": str(card.device_name), "arch": gpu_arch()}
        facts |= {"multiprocessors": int(card.multi_processor_count), "driver's CUDA": driver_version()}
        facts |= {} if is_stand_in() else {"cuDNN": torch.backends.cudnn.version()}
    facts |= {"date": f"{datetime.now(UTC):%Y-%m-%d}", "Python": platform.python_version()}
    return facts | {"TVM": tvm.__version__, "PyTorch": torch.__version__, "Triton": triton.__version__}


if __name__ == "__main__":
    raise SystemExit(main())
