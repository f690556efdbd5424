"""PyTorch's tracers and transforms. They see ops, and so cannot follow a kernel that is given addresses."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any


def tracing_test(torch: Any) -> Callable[[], bool]:
    """A quick function that is false unless `tracer_finder`'s may find something."""
    internals, forward_ad = torch._C, torch.autograd.forward_ad
    is_jit_tracing, is_transformed = internals._is_tracing, internals._are_functorch_transforms_active
    dispatch_modes, function_modes = internals._len_torch_dispatch_stack, internals._len_torch_function_stack
    return lambda: (
        is_jit_tracing()
        or is_transformed()
        or dispatch_modes()
        or function_modes()
        or forward_ad._current_level >= 0
    )


def tracer_finder(torch: Any) -> Callable[[Any], str | None]:
    """A function from a tensor to the name of what would miss a kernel's work on it, if there is any."""
    forward_ad, may_be_tracing = torch.autograd.forward_ad, tracing_test(torch)

    def find(tensor: Any) -> str | None:
        if not may_be_tracing():
            return None
        if torch._C._is_tracing():
            return "torch.jit.trace"
        if torch._C._are_functorch_transforms_active():
            return "a torch.func transform"
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            return "forward-mode AD"
        return _tracing_mode(torch)

    return find


def _tracing_mode(torch: Any) -> str | None:
    """Other modes, such as a counter of operations, only watch a call that really runs."""
    keys = torch._C._TorchDispatchModeKey
    if torch._C._get_dispatch_mode(keys.PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY):
        return "make_fx or torch.export"
    if torch._C._get_dispatch_mode(keys.FAKE):
        return "FakeTensorMode"
    return "FunctionalTensorMode" if torch._C._get_dispatch_mode(keys.FUNCTIONAL) else None


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, hidden from `torch.compile`, which would spend seconds on tracing our own compiler."""
    return _disabled(function) if "torch._dynamo" in sys.modules else function


@cache
def _disabled(function: Callable[..., Any]) -> Any:
    return sys.modules["torch"].compiler.disable(function)
