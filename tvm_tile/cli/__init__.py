"""The `tvm-tile` command. Each subcommand is a module with `add_arguments(parser)` and `main(args)`."""

import argparse
from collections.abc import Sequence

from tvm.error import DiagnosticError

from tvm_tile.engines import Unsupported

from . import cache, demo, export, report, tune

COMMANDS = {"demo": demo, "report": report, "tune": tune, "export": export, "cache": cache}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tvm-tile", description="Tile kernels for Apache TVM.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    args = parser.parse_args(argv)
    try:
        return int(COMMANDS[args.command].main(args))
    except (OSError, TypeError, ValueError, DiagnosticError, Unsupported) as error:
        parser.exit(2, f"tvm-tile {args.command}: {error}\n")
