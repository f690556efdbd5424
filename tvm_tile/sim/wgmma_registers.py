"""The rules for registers that wgmma uses: a fence after writing them, a wait before touching them."""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from .clocks import Clocks
from .errors import Fault
from .scalar_types import Array
from .threads import WARPGROUP, Group


class WgmmaRegisters:
    """Times are kept for each warpgroup. The arrays are shared between registers and never changed."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._done = clocks.tracks["wgmma"].done[::WARPGROUP]
        self._never = np.zeros(len(self._done), np.int64)
        self._fenced = self._never
        self._results: dict[int, Array] = {}  # when a wgmma that writes the register was issued
        self._inputs: dict[int, Array] = {}  # the same for one that reads it
        self._written: dict[int, Array] = {}  # when another instruction last wrote it

    def _stamp(self, times: dict[int, Array], numbers: Iterable[int], group: Group) -> None:
        updated: dict[int, tuple[Array, Array]] = {}
        for number in numbers:
            old = times.get(number, self._never)
            if id(old) not in updated:
                updated[id(old)] = old, self._raised(old, group, self._clocks.now)
            times[number] = updated[id(old)][1]

    def _raised(self, old: Array, group: Group, time: Array | int) -> Array:
        new = old.copy()
        new[group.units(WARPGROUP)] = time
        return new

    def _first_since(
        self, times: dict[int, Array], numbers: Iterable[int], since: Array, group: Group
    ) -> tuple[str, int] | None:
        """An instruction in `times` that is not before `since`, and a thread for which it is not."""
        for when in {id(times[n]): times[n] for n in numbers if n in times}.values():
            units = group.units(WARPGROUP)
            late = units[when[units] > since[units]]
            if len(late):
                thread = group.threads[np.searchsorted(group.threads, late[0] * WARPGROUP)]
                return str(self._clocks.history[when[late[0]]]), int(thread)
        return None

    def fence(self, group: Group) -> None:
        self._fenced = self._raised(self._fenced, group, self._clocks.now)

    def issue(self, results: list[int], inputs: list[int], group: Group) -> None:
        units = group.units(WARPGROUP)
        if not self._fenced[units].all():
            thread = units[self._fenced[units].argmin()] * WARPGROUP
            raise Fault("missing fence", "no wgmma.fence comes before the first wgmma", thread)
        if late := self._first_since(self._written, results + inputs, self._fenced, group):
            detail = f"no wgmma.fence lies between {late[0]}, which writes a register, and this wgmma"
            raise Fault("missing fence", detail, late[1])
        self.read(inputs, group)
        self._stamp(self._results, results, group)
        self._stamp(self._inputs, inputs, group)

    def forget_finished(self) -> None:
        for times in (self._results, self._inputs):
            distinct = {id(when): when for when in times.values()}
            finished = {key for key, when in distinct.items() if (when <= self._done).all()}
            for number in [number for number, when in times.items() if id(when) in finished]:
                del times[number]

    def read(self, numbers: Iterable[int], group: Group) -> None:
        if self._results and (late := self._first_since(self._results, numbers, self._done, group)):
            raise Fault("missing wait", f"a register is used while {late[0]} may still write it", late[1])

    def write(self, numbers: list[int], group: Group) -> None:
        self.read(numbers, group)
        if self._inputs and (late := self._first_since(self._inputs, numbers, self._done, group)):
            raise Fault("missing wait", f"a register is written while {late[0]} may still read it", late[1])
        self._stamp(self._written, numbers, group)

    def move(self, targets: list[int], sources: list[int], group: Group) -> None:
        """Compilers copy, pack and unpack these registers at any point, and ptxas removes the moves.

        So a move is neither a read nor a write: its targets take on the state of its sources.
        """
        units = group.units(WARPGROUP)
        for times in (self._results, self._written):
            inherited = [times[number] for number in sources if number in times]
            moved = reduce(np.maximum, inherited) if inherited else self._never
            for target in targets:
                if inherited or target in times:
                    old = times.get(target, self._never)
                    times[target] = moved if group.full else self._raised(old, group, moved[units])
