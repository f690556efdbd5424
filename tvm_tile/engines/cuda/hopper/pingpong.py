"""Ping-pong: two warpgroups take a block's tiles in turn, so one's epilogue overlaps the other's products."""

from collections.abc import Callable

from tvm_tile import ir
from tvm_tile.engines.cuda.allocation import Memory
from tvm_tile.engines.instructions import THREAD, ptx, thread
from tvm_tile.ir import Code, Expr

from .rings import Ring

TEAMS = 2


class PingPong:
    """The teams share the rings. A turn passes with the state that each ring has reached.

    So a team need not know how many slots the other's tile took.
    """

    def __init__(self, memory: Memory, rings: list[Ring]) -> None:
        self.memory, self.rings = memory, rings
        self.tile, self.tiles = (memory.variable(name, 0) for name in ("tile", "tiles"))
        """The number of the team's tile among the block's, and how many the block has."""

    def each_tile(self, count: Expr, body: Callable[[Expr], Code]) -> Code:
        """`body(n)` for the running team's share of the block's `count` tiles."""
        team, threads = self.memory.team, self.memory.arrangement.threads

        def one(n: Expr) -> Code:
            return ir.assign(self.tile, n * TEAMS + team), body(self.tile)

        code = ir.seq(ir.assign(self.tiles, count), ir.rolled((self.tiles + 1 - team) // TEAMS, one, "turn"))
        return ir.replace_calls(code, THREAD, lambda own: own % threads)

    def _mailbox(self, team: Expr, ring: int) -> Expr:
        start = self.memory.reserve(self, 4 * TEAMS * len(self.rings), 4) // 4
        return self.memory.shared("int32")[start + ring * TEAMS + team]

    def _barrier(self, action: str, team: Expr) -> Expr:
        return ptx(f"bar.{action}", ir.u32(1 + team), ir.u32(TEAMS * self.memory.arrangement.threads))

    def take_turn(self) -> Code:
        team, code = self.memory.team, []
        for n, ring in enumerate(self.rings):
            declaration, state = ir.variable("state", self._mailbox(team, n))
            code += [declaration, ring.resume(state)]
        return ir.when(self.tile > 0, [self._barrier("sync", team), code])

    def pass_turn(self) -> Code:
        other = 1 - self.memory.team
        states = [ir.assign(self._mailbox(other, n), ring.state) for n, ring in enumerate(self.rings)]
        passed = ir.when(thread() == 0, states), self._barrier("arrive", other)
        return ir.when(self.tile + 1 < self.tiles, passed)
