"""What `tvm-tile` does. Each subcommand is a module. `tvm_tile_command` has their arguments."""

from collections.abc import Sequence

from tvm.error import DiagnosticError

import tvm_tile_command
from tvm_tile.engines import Unsupported

from . import cache, demo, export, report, tune

COMMANDS = {"demo": demo, "report": report, "tune": tune, "export": export, "cache": cache}


def main(argv: Sequence[str] | None = None) -> int:
    parser = tvm_tile_command.parser()
    args = parser.parse_args(argv)
    try:
        return int(COMMANDS[args.command].main(args))
    except (NotImplementedError, OSError, TypeError, ValueError, DiagnosticError, Unsupported) as error:
        parser.exit(2, f"tvm-tile {args.command}: {error}\n")
