"""A function's captures mean what they mean in Python, or are refused."""

import collections
import dataclasses
import enum
import functools
import gc
import types
import weakref

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tvm_tile.runtime.arrays.transfer import call_on

PLACES, ONE = np.arange(4, dtype="float32")[:, None], np.ones((1, 1), "float32")
TABLE = np.float32([3, 5, 7, 11])


def at(s):
    """An index that the call's shapes prove good."""
    return T.int32(s) & 3


def computed(function):
    """`function` at the indices 0 to 3, in a kernel."""
    return tt.matmul(PLACES, ONE, epilogue=lambda s: T.float32(function(at(s))))[:, 0].tolist()


@dataclasses.dataclass(frozen=True)
class Settings:
    table: np.ndarray = dataclasses.field(compare=False)
    name: str = "a"

    @property
    def own(self):
        return self.table

    @property
    def shared(self):
        return TABLE

    def __len__(self):
        return 0


class Base:
    inherited = TABLE

    def look_up(self, n):
        return self.table[n]


class Derived(Base):
    __slots__ = ("table", "unset")

    def __init__(self):
        self.table = TABLE

    def look_up(self, n):
        return super().look_up(n)

    @staticmethod
    def static(n):
        return TABLE[n]

    def __call__(self, n):
        return TABLE[n]


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Registered(metaclass=type("Registry", (type,), {"__module__": __name__})):
    is_on = True


class Kind(enum.Enum):
    NEAR = 1


def recursive(n, depth=2):
    return recursive(n, depth - 1) if depth else TABLE[n]


def tagged(n):
    return TABLE[n] if getattr(tagged, "is_on", False) else 0


def shared_cell():
    step = 0

    def advance():
        nonlocal step
        step = 1

    return lambda n: [advance(), TABLE[n] if step else 0][1]


tagged.is_on = True
settings, derived, pair = Settings(TABLE), Derived(), collections.namedtuple("Pair", "table size")(TABLE, 4)
module, cyclic = types.ModuleType("tables"), types.SimpleNamespace(table=TABLE, words=np.array(["a"]))
module.table, cyclic.owner = TABLE, [cyclic]
by_settings, defaults = {settings: 1}, collections.defaultdict(lambda: TABLE)
attributes, queue, scale = Attributes(table=TABLE), collections.deque([TABLE]), np.array(1, "float32")
weak, ids = weakref.WeakKeyDictionary({derived: 1}), {id(TABLE)}


def when(condition, n):
    return TABLE[n] if condition else 0


SAME_AS_THE_TABLE = {
    "isinstance": lambda n: when(isinstance(settings, Settings) and not isinstance(settings, Base), n),
    "type": lambda n: when(type(settings) is Settings and type(TABLE) is np.ndarray, n),
    "an array's class": lambda n: when(isinstance(TABLE, np.ndarray) and isinstance(scale, np.ndarray), n),
    "an array's layout": lambda n: when(TABLE.dtype == "float32" and TABLE.size == 4 and scale.ndim == 0, n),
    "hasattr": lambda n: when(not hasattr(derived, "unset") and not hasattr(TABLE, "to"), n),
    "truth": lambda n: when(not settings and pair, n),
    "a dataclass": lambda n: dataclasses.replace(settings, name="b").table[n],
    "a key": lambda n: when(by_settings.get(settings) and settings in [settings] and Kind(1) is Kind.NEAR, n),
    "identity": lambda n: when(weak.get(derived) and id(TABLE) in ids, n),
    "a metaclass": lambda n: when(Registered.is_on, n),
    "a property": lambda n: settings.own[n],
    "a property's global": lambda n: settings.shared[n],
    "a class attribute": lambda n: derived.inherited[n],
    "super": lambda n: derived.look_up(n),
    "a static method": lambda n: derived.static(n),
    "a callable object": derived,
    "a bound method": derived.look_up,
    "a partial": functools.partial(lambda n, held: held.table[n], held=pair),
    "a named tuple": lambda n: pair._replace(size=0).table[n],
    "a module": lambda n: module.table[n],
    "a cycle": lambda n: cyclic.owner[0].owner[0].table[n],
    "a defaultdict": lambda n: defaults["any"][n],
    "a dict's subclass": lambda n: attributes.table[n],
    "a deque": lambda n: queue[-1][n],
    "recursion": recursive,
    "a function's attribute": tagged,
    "a shared cell": shared_cell(),
    "globals": lambda n: when(globals().get("pair"), n),
    "a comprehension": lambda n: next(each.table[n] for each in [pair]),
}


@pytest.mark.parametrize("name", SAME_AS_THE_TABLE)
def test_what_python_computes(name):
    assert computed(SAME_AS_THE_TABLE[name]) == TABLE.tolist()
    assert [SAME_AS_THE_TABLE[name](n) for n in range(4)] == TABLE.tolist()


def test_elements():
    def function(n):
        first, *_, last = TABLE
        return TABLE[n - 4] + TABLE[-2] * scale + first * last

    assert computed(function) == [function(n) for n in range(4)]


ROWS, FLAG = np.arange(8).reshape(4, 2), np.array([False])


@pytest.mark.parametrize(
    "function",
    [
        lambda n: ROWS[n] == ROWS[0],
        lambda n: ROWS[n] != 0,
        lambda n: 1 if FLAG else 0,
        lambda n: 3 in TABLE,
        lambda n: np.sum(ROWS),
        lambda n: np.abs(TABLE)[n],
        lambda n: np.asarray(TABLE)[0],
        lambda n: np.float32(2) * TABLE,
        lambda n: np.array_equal(ROWS, ROWS),
        lambda n: TABLE.max(),
        lambda n: getattr(ROWS, "T", ROWS)[0, 1],
        lambda n: TABLE[1:][n],
        lambda n: TABLE[True],
        lambda n: TABLE[n < 2],
        lambda n: TABLE[n, 0],
    ],
)
def test_what_needs_an_array_s_values_is_refused(function):
    with pytest.raises(
        TypeError, match=r"(ROWS|TABLE|FLAG) is an array of shape .* one integer for each axis"
    ):
        computed(function)


@pytest.mark.parametrize("index", [4, -5])
def test_a_constant_index_outside(index):
    with pytest.raises(TypeError, match=f"index {index} is outside an axis of length 4 of TABLE"):
        computed(lambda n: TABLE[index])


def test_a_change_behind_a_library_s_wrapper_is_seen():
    torch, factor = pytest.importorskip("torch"), [2]
    function = torch.no_grad()(lambda s: s * factor[0])
    for factor[0] in 2, 3:
        assert tt.matmul(ONE, ONE, epilogue=function) == factor[0]


def test_a_torch_module():
    torch = pytest.importorskip("torch")

    class Bias(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = torch.nn.Linear(2, 2)  # It requires grad, which a kernel's arguments must not.
            self.register_buffer("table", torch.from_numpy(TABLE))

        def forward(self, n):
            return self.table[n] if torch.is_tensor(self.table) and self.training else 0

    bias = Bias()
    assert computed(torch.nn.Sequential(bias)) == TABLE.tolist()
    assert computed(bias.eval()) == [0] * 4


def test_an_object_s_arrays_go_to_the_device():
    def on_device(a, b, epilogue):
        assert isinstance(epilogue.__self__.table, type(a))
        return tt.matmul(a, b, epilogue=epilogue)

    class Holder:
        def __init__(self):
            self.table, self.words = TABLE, np.array(["a"])

        def look_up(self, s):
            return self.table[at(s)]

    assert call_on(tvm.cpu(), on_device, PLACES, ONE, Holder().look_up)[:, 0].tolist() == TABLE.tolist()


def test_no_captured_array_is_kept():
    table = TABLE.copy()
    reference = weakref.ref(table)
    assert computed(lambda n, table=table: table[n]) == TABLE.tolist()
    del table
    gc.collect()
    assert reference() is None


def test_a_cache_of_the_function_s_gets_the_array_itself():
    cache = {}
    for _ in range(2):
        assert computed(lambda n: cache.setdefault("table", TABLE)[n]) == TABLE.tolist()
        assert cache["table"] is TABLE


def test_an_object_that_a_class_holds_stays_itself():
    class Defaults:
        settings = Settings(TABLE)

    given = Defaults.settings
    assert computed(lambda n: given.table[1] * (given is Defaults.settings)) == [5] * 4
