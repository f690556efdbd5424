"""The record of one kernel launch."""

from dataclasses import dataclass, field

Dim3 = tuple[int, int, int]


@dataclass
class Launch:
    """A launch's shape, and what the blocks that ran did."""

    kernel: str
    grid: Dim3
    block: Dim3
    cluster: Dim3
    shared_bytes: int
    """Static and dynamic shared memory of one block."""
    blocks_run: int = 0
    tensor_core_flops: int = 0
    """2mnk for each matrix instruction, padding included."""
    bytes_read: dict[str, int] = field(default_factory=dict)
    """Global bytes that threads asked for, by array: "arg0", "arg1", ..., "scratch0", ..."""
    bytes_written: dict[str, int] = field(default_factory=dict)
    sectors: int = 0
    """32-byte sectors of global memory touched, summed over each warp's accesses."""
    bank_conflicts: int = 0
    """Extra passes through shared memory that bank conflicts cost."""
    bank_conflicts_by_line: dict[int, int] = field(default_factory=dict, repr=False)
    """The same, by the PTX line of the instruction."""
    barriers: int = 0
    """Completed block, named and cluster barriers, summed over blocks."""
    is_dependent: bool = field(default=False, repr=False)
    """Whether it may start before the launch ahead of it has ended."""

    @property
    def global_read_bytes(self) -> int:
        return sum(self.bytes_read.values())

    @property
    def global_write_bytes(self) -> int:
        return sum(self.bytes_written.values())

    @property
    def global_bytes(self) -> int:
        return self.global_read_bytes + self.global_write_bytes
