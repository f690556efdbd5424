"""The blocks of a cluster that hold one tile between them, and how they pass values to each other.

`thread()` counts through the whole cluster, so layouts, loads and stores need not know of it.
"""

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.instructions import ptx, thread
from tvm_tile.ir import Code, Expr

from .allocation import Memory


class Cluster:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.blocks = memory, memory.arrangement.cluster
        self.barriers: list[Expr] = []
        self.is_first_thread = thread() % memory.arrangement.threads == 0
        self._has_joined = memory.variable("has_joined", 0)

    def start(self) -> Code:
        """What goes at the top of the kernel, once all its exchanges have been made."""
        barriers = [ptx("mbarrier.init.shared.b64", each, ir.u32(1)) for each in self.barriers]
        return (
            ir.when(self.is_first_thread, [barriers, ptx("fence.mbarrier_init.release.cluster")]),
            ptx("barrier.cluster.arrive.relaxed"),
        )

    def join(self) -> Code:
        """Wait until every block has started. It comes as late as it can, so that loads are under way."""
        return ir.when(self._has_joined == 0, [ptx("barrier.cluster.wait"), ir.assign(self._has_joined, 1)])

    def sync(self) -> Code:
        return self.join(), ptx("barrier.cluster.arrive"), ptx("barrier.cluster.wait")


class Exchange:
    """Threads store into every block of the cluster, whose mbarrier counts the bytes as they land.

    It has shared memory of its own, so it needs a barrier of the whole cluster only when it runs again.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, memory = cluster, cluster.memory
        self.barrier = tirx.address_of(memory.shared("uint64")[memory.reserve(self, 8, 8) // 8])
        self.runs = memory.variable("runs", 0)
        cluster.barriers.append(self.barrier)

    def send(self, rank: Expr, target: Expr, word: Expr) -> Code:
        """Store a word of 32 or 64 bits at `target` in the shared memory of block `rank`."""
        code, remote = [], []
        for pointer in (tirx.address_of(target), self.barrier):
            declaration, address = ir.variable("remote", ir.u32(0))
            local = ir.builder.cuda.cvta_generic_to_shared(pointer)
            code += [declaration, ptx("mapa.shared::cluster.u32", address, local, ir.u32(rank))]
            remote.append(address)
        store = f"st_async.shared::cluster.mbarrier::complete_tx::bytes.b{8 * ir.itemsize(ir.dtype_of(word))}"
        return code, ptx(store, remote[0], word, remote[1])

    def run(self, sends: Code, nbytes: int) -> Code:
        """Run `sends`, and wait for the `nbytes` that they bring each block."""
        expect = ptx("mbarrier.arrive.expect_tx.shared.b64", self.barrier, ir.u32(nbytes))
        return (
            ir.when(self.runs == 0, self.cluster.join(), self.cluster.sync()),
            ir.when(self.cluster.is_first_thread, expect),
            sends,
            ir.builder.cuda.mbarrier_wait_acquire_cluster(self.barrier, self.runs & 1),
            ir.assign(self.runs, self.runs + 1),
        )


def word_dtype(dtype: str) -> str:
    """The word in which a value travels."""
    return "uint64" if ir.itemsize(dtype) == 8 else "uint32"


def to_word(value: Expr) -> Expr:
    dtype = ir.dtype_of(value)
    bits = tirx.reinterpret(f"uint{8 * ir.itemsize(dtype)}", value) if "float" in dtype else value
    return ir.cast(word_dtype(dtype), bits)


def from_word(dtype: str, word: Expr) -> Expr:
    if "float" not in dtype:
        return ir.cast(dtype, word)
    return tirx.reinterpret(dtype, ir.cast(f"uint{8 * ir.itemsize(dtype)}", word))
