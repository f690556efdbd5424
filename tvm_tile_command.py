"""The arguments of `tvm-tile`. They lie outside the package, so that `--help` does not wait for TVM."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

# A test holds these two to the package.
OPS = (
    "attention",
    "attention_backward",
    "conv",
    "grouped_matmul",
    "layer_norm",
    "matmul",
    "merge_attention",
    "reduce",
    "rms_norm",
    "softmax",
    "topk",
)
ENGINES = ("wgmma", "mma", "wmma", "simt", "cpu")


def main(argv: Sequence[str] | None = None) -> int:
    parser().parse_args(argv)
    from tvm_tile import cli

    return cli.main(argv)


def parser() -> ArgumentParser:
    top = ArgumentParser(prog="tvm-tile", description="Tile kernels for Apache TVM.")
    subparsers = top.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> ArgumentParser:
        return subparsers.add_parser(name, help=text, description=text)

    demo = command(
        "demo", "Build a matmul and a causal attention for WMMA, run them, and compare with NumPy."
    )
    demo.add_argument("--simulate", action="store_true", help="use the simulator even if there is a GPU")

    report = command(
        "report", "Show the registers, memory and main loop of an op's CUDA kernels. It needs no GPU."
    )
    _add_workload(report)
    report.add_argument(
        "--show",
        choices=["table", "markdown", "cuda", "ptx", "sass"],
        default="table",
        help="the report, or the kernels' code (default: %(default)s)",
    )

    tune = command("tune", "Find an op's fastest plan at given shapes, and store it for later calls.")
    _add_workload(tune)
    tune.add_argument("--remote", metavar="HOST:PORT[/KEY]", help="time through this TVM RPC server")
    tune.add_argument("--trials", type=int, default=48, help="the most plans to try (default: %(default)s)")
    tune.add_argument("--workers", type=int, help="processes that compile (default: one for each core)")
    tune.add_argument("--folder", help="where the table goes (default: where array calls look for it)")

    export = command(
        "export", "Write a model, an op or a file's functions as a library that needs only TVM's runtime."
    )
    _add_workload(export, takes_models=True)
    export.add_argument("-o", "--output", type=Path, required=True, help="the library, such as matmul.so")

    cache = command("cache", "Show the kernel cache, or empty it.")
    cache.add_argument("--clear", action="store_true", help="remove every compiled kernel")
    return top


def _add_workload(parser: ArgumentParser, takes_models: bool = False) -> None:
    what = (
        f"an array op ({', '.join(OPS)}), FILE.py:NAME for one of your own, or FILE.py[:NAME] for PrimFuncs"
    )
    arguments = "an array, as 8x128, 8x128:int8 or [0,5,8], or an option, as causal=True or mask=8x8:bool"
    if takes_models:
        what = f"MODEL.onnx, {what}"
        arguments += "; for a model, a size to fix, as batch_size=1 or input_ids=1x128"
    parser.add_argument("what", metavar="OP|FILE", help=what)
    parser.add_argument("arguments", nargs="*", metavar="ARGUMENT", help=arguments)
    parser.add_argument("--dtype", help="of arrays that name none (default: float16, if the op takes it)")
    parser.add_argument("--engine", choices=ENGINES)
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--arch",
        help="such as sm_90a (default for an op: this machine's GPU, else one that suits the engine)",
    )
    where.add_argument("--target", help="any TVM target, such as llvm")
    if takes_models:
        where.add_argument(
            "--mcpu",
            help="a CPU by LLVM's name, or native (default for a model, on x86: x86-64-v3, any with AVX2)",
        )
