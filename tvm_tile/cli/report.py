"""Show the registers, memory and main loop of an op's CUDA kernels. It needs no GPU."""

from argparse import Namespace

from tvm_tile.toolchain import compile_cuda, cuda_arch, cuda_source
from tvm_tile.toolchain.report import report

from . import workload


def main(args: Namespace) -> int:
    target = workload.target_of(args)
    module = workload.build(workload.functions_of(args, target), target)
    if args.show == "cuda":
        print(cuda_source(module))
    elif args.show == "ptx":
        print(compile_cuda(cuda_source(module), cuda_arch(module)).ptx)
    elif args.show == "sass":
        print("\n\n".join(f"// {kernel.name}\n{kernel.sass}" for kernel in report(module).kernels))
    else:
        print(report(module).markdown() if args.show == "markdown" else report(module))
    return 0
