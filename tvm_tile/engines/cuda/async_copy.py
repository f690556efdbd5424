"""The cp.async skeleton: every thread both loads and computes, with one block-wide barrier for each stage.

Before sm_80 there is no cp.async. There, shared memory holds one stage, and the next waits in registers.
"""

from functools import partial
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import Arrays
from tvm_tile.engines.control_flow import Launch, at_block, block_count, control, cuda_kernel, iterate
from tvm_tile.engines.engine import CudaEngine
from tvm_tile.engines.instructions import sync_block, thread
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import Work, is_kind, touched
from tvm_tile.kernel.tree import Assign, Loop, Node, resolve, walk
from tvm_tile.lowering.schedule import Planned
from tvm_tile.toolchain.archs import capability

from . import dependent_launch
from .allocation import Memory
from .cluster import Cluster
from .copies import Copy, commit, wait
from .emitters import compute


def lower(planned: Planned, arrays: Arrays, target: Any) -> Launch:
    assert isinstance(planned.engine, CudaEngine)
    kernel, memory = planned.kernel, Memory(planned.kernel, planned.arrangement, arrays)
    block = ir.Var("block", "int32")
    skeleton = _Skeleton(memory, planned.engine, is_async=capability(str(target.arch)) >= 80)
    blocks = planned.arrangement.cluster
    body = at_block(kernel, block // blocks, skeleton.code(kernel.body, repeated=False))
    if dependent_launch.is_available(target):
        body = dependent_launch.wait_for_earlier_kernels(), body
    if skeleton.cluster:
        body = skeleton.cluster.start(), body, skeleton.cluster.join()
    code = cuda_kernel(memory, block, block_count(kernel) * blocks, planned.arrangement.threads, body)
    return Launch(code, shared_bytes=memory.shared_bytes)


class _Skeleton:
    def __init__(self, memory: Memory, engine: CudaEngine, is_async: bool) -> None:
        self.memory, self.engine, self.is_async = memory, engine, is_async
        self.cluster = Cluster(memory) if memory.arrangement.cluster > 1 else None

    def wait(self, pending: int) -> Code:
        return wait(pending) if self.is_async else None

    def copy(self, work: Work) -> Copy:
        threads = self.memory.arrangement.threads
        # Each block of a cluster loads a copy of its own.
        return Copy(self.memory, work, thread() % threads if self.cluster else thread(), threads)

    def code(self, nodes: list[Node], repeated: bool) -> Code:
        """With `repeated` the nodes are in a loop, so warps may still read what a copy overwrites."""
        code: list[Code] = []
        pending: set[str] = set()
        for node in nodes:
            if isinstance(node, Work) and node.kind == "copy":
                copy = self.copy(node)
                code.append(sync_block() if repeated and not pending else None)
                code.append([copy.into(0), commit()] if self.is_async else copy.through_registers())
                pending.update(node.writes)
            elif (
                isinstance(node, Loop)
                and node.stages > 1
                and any(is_kind(each, "copy") for each in node.body)
            ):
                code.append(sync_block() if repeated else None)
                # Its first wait and barrier also cover the pending copies.
                code.append(self.pipeline(node) if self.is_async else self.pipeline_in_registers(node))
            else:
                if pending & touched(node):
                    code += [self.wait(0), sync_block()]
                    pending.clear()
                if isinstance(node, Work):
                    code.append(compute(self.memory, self.engine, node, cluster=self.cluster))
                else:
                    code.append(
                        control(node, partial(self.code, repeated=repeated or isinstance(node, Loop)))
                    )
        return code, self.wait(0) if pending else None  # A copy that nothing has read must end too.

    def pipeline(self, loop: Loop) -> Code:
        memory, stages = self.memory, loop.stages
        copies = [node for node in loop.body if isinstance(node, Work) and node.kind == "copy"]
        scalars = self.scalars_for(loop, copies)
        current = memory.variable("slot", 0)
        following = tirx.Select(current == stages - 1, 0, current + 1)
        for work in copies:
            memory.region(work.writes[0], stages)
            memory.slots[work.writes[0]] = current
        fills = [self.copy(work) for work in copies]
        cursors = [each.vectors.follow(loop) for each in fills if each.vectors]
        declare, count = ir.variable("count", loop.count)
        # Past the last iteration, such copies read nothing. With no branch, they mix in among the products.
        harmless = all(each.vectors and each.vectors.ends_with(loop) for each in fills)
        limits = [each.vectors.window.inside for each in fills if each.vectors]
        reads = ir.array_reads(resolve([limits, scalars], memory.definitions))
        harmless = harmless and not ir.mentions(reads, loop.var)

        def fetch(step: Expr, slot: Expr) -> Code:
            code = ir.seq(scalars, [each.into(slot) for each in fills], [advance for _, advance in cursors])
            return ir.when(
                harmless or step < count, ir.substitute(code, {loop.var: loop.start + step})
            ), commit()

        def iteration(step: Expr, nodes: list[Node]) -> Code:
            return (
                # The barrier shows everyone this step's operands, and frees the slot of the step before.
                [wait(stages - 2), sync_block(), fetch(step + stages - 1, current)],
                # Whichever form ptxas makes the fewest instructions of.
                ir.assign(current, step % stages if stages in (4, 8) else following),
                self.code(nodes, repeated=True),
            )

        return (
            [declare, [start for start, _ in cursors]],
            ir.assign(current, stages - 1),
            ir.rolled(stages - 1, lambda step: fetch(step, step), "ahead"),
            iterate(loop, [node for node in loop.body if not is_kind(node, "copy")], 0, iteration),
            wait(0),
        )

    def pipeline_in_registers(self, loop: Loop) -> Code:
        """The next step's operands are loaded before this one's work, and stored after it."""
        copies = [node for node in loop.body if isinstance(node, Work) and node.kind == "copy"]
        scalars, fills = self.scalars_for(loop, copies), [self.copy(work) for work in copies]
        cursors = [each.vectors.follow(loop) for each in fills if each.vectors]
        loads, stores = zip(*(each.through_registers() for each in fills), strict=True)
        declare, count = ir.variable("count", loop.count)

        def at(step: Expr, code: Code) -> Code:
            return ir.when(step < count, ir.substitute(ir.seq(scalars, code), {loop.var: loop.start + step}))

        def load(step: Expr) -> Code:
            return at(step, [loads, [advance for _, advance in cursors]])

        def iteration(step: Expr, nodes: list[Node]) -> Code:
            work = self.code(nodes, repeated=True)
            return sync_block(), load(step + 1), work, sync_block(), at(step + 1, stores)

        return (
            [declare, [start for start, _ in cursors], load(ir.i32(0)), at(ir.i32(0), stores)],
            iterate(loop, [node for node in loop.body if not is_kind(node, "copy")], 0, iteration),
        )

    def scalars_for(self, loop: Loop, copies: list[Work]) -> Code:
        """The assignments that must run again to load for a later iteration."""
        known = self.memory.definitions
        changing = [node.stmt.buffer for node in walk(loop.body) if isinstance(node, Assign)]
        for work in copies:
            if ir.mentions(resolve(work.stmt, known), *changing):
                raise ValueError(
                    f"{work.writes[0]!r} is loaded ahead of its iteration, "
                    "so its source cannot use a scalar that the loop updates; "
                    "compute it from the loop's variable"
                )
        return [node.stmt for node in loop.body if isinstance(node, Assign) and node.stmt.buffer in known]
