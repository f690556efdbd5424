"""An array call taken apart, so that it can be built with any plan and run in another process."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tvm_tile.runtime.arrays.pointers import byte_span, tensor_at
from tvm_tile.runtime.cache.kernels import function_for
from tvm_tile.runtime.call.dispatch import jobs
from tvm_tile.runtime.call.job import Job
from tvm_tile.runtime.call.plan_choice import CHOOSER
from tvm_tile.schedules import tuned
from tvm_tile.schedules.common.views import View

from . import device


class OpenCall:
    """`call()` for `target`, or for where its arrays are. The plan of its first kernel is left open."""

    planner: Callable[..., Any]
    problem: dict[str, Any]
    default: Any

    def __init__(self, call: Callable[[], Any], target: Any) -> None:
        self._call, self._target = call, target
        self._asked: tuple[Callable[..., Any], dict[str, Any]] | None = None
        self.job = self._job(None)
        if self._asked is None:
            raise ValueError(
                "this call has no plan to tune: it must be an op that takes `plan`, called without one"
            )
        if not all(view.size for _, view in self.job.arrays.values()):
            raise ValueError("an empty array leaves nothing to time")
        for view in (x for each in self.job.calls for x in each.parameters() if isinstance(x, View)):
            dense = View.dense(view.source, view.dtype, view.shape)
            if any(view.strides[axis] != dense.strides[axis] for axis in view.static_strides):
                raise ValueError(
                    f"this op compiles in the strides of {view.source}: tune it on a dense array"
                )
        self.planner, self.problem = self._asked
        self.default = self.planner(self.job.target.tvm, **self.problem)

    def functions(self, plan: Any) -> list[str]:
        """Each op's PrimFunc, as JSON."""
        job = self._job(plan)
        return [tvm.ir.save_json(function_for(each, job.target)) for each in job.calls]

    def on_device(self, plan: Any, libraries: Sequence[Path], site: device.Site, folder: Path) -> device.Call:
        """The call for a worker to make. The inputs' bytes are written to `folder`, once."""
        job = self._job(plan)
        inputs = {name: job.arrays[name][1] for name in (*job.inputs, *job.updated)}
        written = {name: view for name, (_, view) in job.arrays.items() if name not in job.inputs}
        steps = []
        for library, each in zip(libraries, job.calls, strict=True):
            arguments = (job.numbers[x] if isinstance(x, str) else x for x in each.parameters())
            steps.append(device.Step(library, tuple(arguments)))
        call = device.Call(site, folder, inputs, written, tuple(steps))
        for name, view in inputs.items():
            if not (file := device.input_file(call, name)).exists():
                low, high = byte_span(view)
                address = job.arrays[name][0].pointer(job.arguments[name]) + low
                data = tensor_at(View.dense(name, "uint8", [high - low]), job.device, address)
                np.asarray(data.numpy()).tofile(file)
        return call

    def _job(self, plan: Any) -> Job:
        def choose(planner: Callable[..., Any], target: Any, *args: Any, **kwargs: Any) -> Any:
            own = tuned.choose(planner, target, *args, **kwargs)
            asked = planner, tuned.problem_of(planner, *args, **kwargs)
            if self._asked is None:
                self._asked = asked
            return plan if plan is not None and asked == self._asked else own

        token = CHOOSER.set(choose)
        try:
            found = jobs(self._target, self._call)
        finally:
            CHOOSER.reset(token)
        if len(found) != 1:
            raise TypeError(f"op must make one array call, as tt.matmul does, but it made {len(found)}")
        return found[0]
