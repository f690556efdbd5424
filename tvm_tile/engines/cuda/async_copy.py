"""The cp.async pipeline: every thread both loads and computes, with one block-wide barrier for each stage.

Before sm_80 there is no cp.async. There, shared memory holds one stage, and the next waits in registers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import Arrays
from tvm_tile.engines.control_flow import at_block, block_count, control
from tvm_tile.engines.engine import Arranged, CudaEngine, Variant
from tvm_tile.engines.instructions import sync_block, thread
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    CopyStep,
    touched,
)
from tvm_tile.kernel.tree import Assign, Loop, Node, Step, resolve, walk
from tvm_tile.toolchain.archs import capability

from . import dependent_launch
from .allocation import Memory
from .cluster import Cluster
from .copies import Copy, commit, wait
from .emitters import Context, emit
from .kernel_body import cuda_kernel
from .loops import iterate, unhoisted
from .scalar_sums import control_in_warps


def lower(arranged: Arranged, arrays: Arrays, target: Any) -> Variant:
    assert isinstance(arranged.engine, CudaEngine)
    kernel, memory = arranged.kernel, Memory(arranged.kernel, arranged.arrangement, arrays, str(target.arch))
    block = ir.Var("block", "int32")
    pipeline = _Pipeline(memory, arranged.engine, is_async=capability(str(target.arch)) >= 80)
    blocks = arranged.arrangement.cluster
    body = at_block(kernel, block // blocks, pipeline.code(kernel.body, repeated=False))
    if dependent_launch.is_available(target):
        body = dependent_launch.wait_for_earlier_kernels(kernel), body
    if pipeline.cluster:
        body = pipeline.cluster.start(), body, pipeline.cluster.join()
    code = cuda_kernel(memory, block, block_count(kernel) * blocks, arranged.arrangement.threads, body)
    return Variant(code, shared_bytes=memory.shared_bytes, slots=memory.slot_counts)


class _Pipeline:
    def __init__(self, memory: Memory, engine: CudaEngine, is_async: bool) -> None:
        self.memory, self.engine, self.is_async = memory, engine, is_async
        self.cluster = Cluster(memory) if memory.arrangement.cluster > 1 else None

    def wait(self, pending: int) -> Code:
        return wait(pending) if self.is_async else None

    def unhoisted(self, code: Code) -> Code:
        return unhoisted(code, self.memory.arrangement.threads * self.memory.arrangement.cluster)

    def copy(self, step: CopyStep) -> Copy:
        threads = self.memory.arrangement.threads
        # Each block of a cluster loads a copy of its own.
        return Copy(self.memory, step, thread() % threads if self.cluster else thread(), threads)

    def code(self, nodes: list[Node], repeated: bool, follows_barrier: bool = False) -> Code:
        """With `repeated` the nodes are in a loop, so warps may still read what a copy overwrites."""
        code: list[Code] = []
        pending: set[str] = set()
        context = Context(self.memory, self.engine, cluster=self.cluster, follows_barrier=follows_barrier)
        for node in nodes:
            if isinstance(node, CopyStep):
                copy = self.copy(node)
                code.append(sync_block() if repeated and not pending else None)
                code.append([copy.into(0), commit()] if self.is_async else copy.through_registers())
                pending.update(node.writes)
            elif isinstance(node, Loop) and _loads_ahead(node):
                code.append(sync_block() if repeated else None)
                pipelined = self.multistage if self.is_async else self.double_buffered
                # Its first wait and barrier also cover the pending copies.
                code.append(pipelined(node, self.unhoisted if repeated else ir.seq))
            else:
                if pending & touched(node):
                    code += [self.wait(0), sync_block()]
                    pending.clear()
                if isinstance(node, Step):
                    code.append(emit(context, node))
                elif isinstance(node, Loop) and any(map(_is_pipeline, walk(node.body))):
                    code.append(control(node, lambda body: self.unhoisted(self.code(body, repeated=True))))
                else:
                    inside = partial(self.code, repeated=repeated or isinstance(node, Loop))
                    code.append(control_in_warps(node, inside))
        return code, self.wait(0) if pending else None  # A copy that nothing has read must end too.

    def multistage(self, loop: Loop, at_edges: Callable[[Code], Code]) -> Code:
        """A loop whose operands cp.async loads `stages - 1` iterations ahead, into a ring of slots."""
        memory, stages = self.memory, loop.stages
        current = memory.variable("slot", 0)
        following = tirx.Select(current == stages - 1, 0, current + 1)
        for step in _copies_in(loop):
            memory.region(step.writes[0], stages)
            memory.slots[step.writes[0]] = current
        ahead = _LoadsAhead(memory, loop, [self.copy(step) for step in _copies_in(loop)])
        # With no branch round them, the copies mix in among the products.
        is_unguarded = ahead.read_nothing_past_the_end()

        def fetch(index: Expr, slot: Expr) -> Code:
            code = ahead.at(index, [[each.into(slot) for each in ahead.copies], ahead.advance])
            return ir.when(is_unguarded or index < ahead.count, code), commit()

        def iteration(index: Expr, nodes: list[Node]) -> Code:
            return (
                # The barrier shows everyone these operands, and frees the slot of the iteration before.
                [wait(stages - 2), sync_block(), fetch(index + stages - 1, current)],
                # Whichever form ptxas makes the fewest instructions of.
                ir.assign(current, index % stages if stages in (4, 8) else following),
                self.code(nodes, repeated=True, follows_barrier=True),
            )

        return (
            ahead.set_up,
            ir.assign(current, stages - 1),
            ir.rolled(stages - 1, lambda index: fetch(index, index), "ahead"),
            iterate(loop, ahead.rest, 0, iteration, at_edges),
            wait(0),
        )

    def double_buffered(self, loop: Loop, at_edges: Callable[[Code], Code]) -> Code:
        """The next iteration's operands wait in registers during this one's work."""
        ahead = _LoadsAhead(self.memory, loop, [self.copy(step) for step in _copies_in(loop)])
        loads, stores = zip(*(each.through_registers() for each in ahead.copies), strict=True)

        def load(index: Expr) -> Code:
            return ir.when(index < ahead.count, ahead.at(index, [loads, ahead.advance]))

        def store(index: Expr) -> Code:
            return ir.when(index < ahead.count, ahead.at(index, stores))

        def iteration(index: Expr, nodes: list[Node]) -> Code:
            work = self.code(nodes, repeated=True, follows_barrier=True)
            return sync_block(), load(index + 1), work, sync_block(), store(index + 1)

        first = ahead.set_up, load(ir.i32(0)), store(ir.i32(0))
        return first, iterate(loop, ahead.rest, 0, iteration, at_edges)


def _copies_in(loop: Loop) -> list[CopyStep]:
    return [node for node in loop.body if isinstance(node, CopyStep)]


def _is_pipeline(node: Node) -> bool:
    return isinstance(node, Loop) and bool(_copies_in(node))


def _loads_ahead(loop: Loop) -> bool:
    return loop.stages > 1 and bool(_copies_in(loop))


class _LoadsAhead:
    """A loop's copies, made ready to run for a later iteration than the `rest` of its body."""

    def __init__(self, memory: Memory, loop: Loop, copies: list[Copy]) -> None:
        self.loop, self.copies, self.definitions = loop, copies, memory.definitions
        self.rest = [node for node in loop.body if not isinstance(node, CopyStep)]
        self._refuse_changing_sources()
        assignments = (node.stmt for node in loop.body if isinstance(node, Assign))
        self.scalars = [each for each in assignments if each.buffer in self.definitions]
        """The assignments that must run again to load for a later iteration."""
        cursors = [each.vectors.follow(loop) for each in copies if each.vectors]
        set_count, self.count = ir.variable("count", loop.count)
        self.set_up = set_count, [start for start, _ in cursors]
        self.advance = [advance for _, advance in cursors]

    def _refuse_changing_sources(self) -> None:
        changing = [node.stmt.buffer for node in walk(self.loop.body) if isinstance(node, Assign)]
        for step in _copies_in(self.loop):
            if ir.mentions(resolve(step.stmt, self.definitions), *changing):
                raise ValueError(
                    f"{step.writes[0]!r} is loaded ahead of its iteration, "
                    "so its source cannot use a scalar that the loop updates; "
                    "compute it from the loop's variable"
                )

    def at(self, index: Expr, code: Code) -> Code:
        """`code`, with the scalars that it needs, for the loop's `index`th iteration."""
        return ir.substitute(ir.seq(self.scalars, code), {self.loop.var: self.loop.start + index})

    def read_nothing_past_the_end(self) -> bool:
        """Whether the copies touch no array in the iterations after the loop's last."""
        if not all(each.vectors and each.vectors.ends_with(self.loop) for each in self.copies):
            return False
        limits = [each.vectors.window.inside for each in self.copies if each.vectors]
        reads = ir.array_reads(resolve([limits, self.scalars], self.definitions))
        return not ir.mentions(reads, self.loop.var)
