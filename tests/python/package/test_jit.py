"""`tegula.jit`, in its lazy and eager styles."""

import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import linecache
import os
import pickle
import runpy
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import tegula
import tegula.language as T


def filler(value):
    @T.prim_func
    def main(Y: T.Tensor(4)):
        with T.Kernel(1):
            T.fill(Y, value)

    return main


@tegula.jit(target="cpu")
def affine(A, scale: T.float32, Bias=None, block=8, dtype: T.dtype = T.float32):
    rows, columns = T.const("rows, columns")
    assert columns % 2 == 0
    A: T.Tensor((rows, columns), dtype)
    if Bias is not None:
        Bias: T.Tensor(columns, dtype)
    Sign = T.empty(rows, columns, dtype="bool")
    C = T.empty((rows, columns), dtype)
    with T.Kernel(rows, T.ceildiv(columns, block)) as (row, part):
        for j in T.Parallel(block):
            column = part * block + j
            C[row, column] = A[row, column] * scale + (0 if Bias is None else Bias[column])
            Sign[row, column] = A[row, column] < 0
    return C, Sign


def test_a_lazy_function_gives_one_kernel_for_each_set_of_arguments():
    calls = []

    @tegula.jit(out_idx=[0], target="cpu")
    def constant(value, unused=(1, [2])):
        calls.append(value)
        return filler(value)

    kernel = constant(3)
    assert isinstance(kernel, tegula.JITKernel) and kernel().tolist() == [3] * 4
    assert constant(value=3) is constant.compile(3, (1, [2])) is kernel and calls == [3]
    assert len({id(constant.get_tir(value)) for value in (1, 1.0, True, 0.0, -0.0, 1)}) == 5
    assert constant.__name__ == "constant" and constant.get_kernel_source(3) == kernel.kernel_source


def test_an_eager_function_runs_and_returns_its_outputs(rng):
    a, bias = rng.standard_normal((3, 10)).astype("float32"), np.ones(10, "float32")
    c, sign = affine(a, 2.0)
    np.testing.assert_array_equal(c, a * 2)
    np.testing.assert_array_equal(sign, a < 0)
    np.testing.assert_array_equal(affine(Bias=bias, scale=4, A=a)[0], a * 4 + 1)

    kernel = affine.compile(rows=3, columns=10)
    assert kernel is affine.compile(a, 0.5) is affine.compile(T.Tensor((3, 10)))
    np.testing.assert_array_equal(kernel(a, 8.0)[0], a * 8)
    assert affine.get_tir(a[:2]) is not affine.get_tir(a) is not affine.get_tir(a, block=4)


def test_sizes_come_from_strides_and_from_several_calls_of_const():
    seen = []

    @tegula.jit
    def strided(A, B, count):
        rows, pitch = T.const("rows pitch")
        A: T.StridedTensor((rows, 2), (pitch, 1), "int16")
        length = T.const("length") if rows > 1 else 1
        B: T.Tensor((length,))
        count: T.int32
        with T.Kernel(count):
            seen.append((rows, pitch, length))

    assert strided.get_tir(np.zeros((3, 5), "int16")[:, :2], np.zeros(7)).out_idx is None
    assert seen == [(3, 5, 7)]


def test_const_strides_are_read_from_arrays_that_have_no_strides_attribute():
    pitches = []

    @tegula.jit
    def eager(A):
        rows, pitch = T.const("rows, pitch")
        A: T.StridedTensor((rows, 6), (pitch, 1), "float32")
        pitches.append(pitch)
        with T.Kernel(1):
            T.clear(A)

    eager.get_tir(tegula.to_device(np.zeros((2, 6), "float32"), "cpu"))
    eager.get_tir(types.SimpleNamespace(shape=(3, 6)))  # As JAX's.
    eager.get_tir(T.StridedTensor((4, 6), (8, 1)))
    assert pitches == [6, 6, 8]


def test_par_compile_keeps_the_order_and_may_skip_failures():
    good, bad = {"rows": 3, "columns": 10}, {"rows": 3, "columns": 9}
    assert affine.par_compile([bad, good], ignore_error=True) == [None, affine.compile(**good)]
    with pytest.raises(tegula.Error, match="columns % 2 == 0"):
        affine.par_compile([bad])


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: affine(np.zeros(4, "float32"), 1.0), "`columns` is read from axis 1 of `A`"),
        (lambda: affine(np.zeros((3, 10), "float32")), "`scale` is missing"),
        (lambda: affine(np.zeros((3, 10), "float32"), 1.0, size=3), "size"),
        (lambda: affine.compile(rows=3), "the size `columns` is unknown"),
        (lambda: affine.compile(rows=3, columns=2, colums=2), "no parameter or T.const size `colums`"),
        (lambda: affine.compile(rows=3, columns=2, block=np.zeros(2)), "`block` is a ndarray"),
        (lambda: tegula.jit(out_idx=0)(affine.func), "cannot have out_idx"),
        (lambda: tegula.jit(lambda: 3)(), "must return a T.prim_func"),
    ],
)
def test_wrong_calls(call, words):
    with pytest.raises(tegula.Error, match=f"test_jit.py.*{words}"):
        call()


def test_compiling_a_jit_function_says_where_its_program_is():
    with pytest.raises(tegula.Error, match="get_tir"):
        tegula.compile(affine)


@pytest.mark.parametrize(
    "mistake, words",
    [
        ("early", "`A` is used before its annotation"),
        ("derived", "`n` cannot be read from the arguments"),
        ("dropped", "`B` must be returned"),
        ("input", "only tensors from T.empty"),
    ],
)
def test_wrong_eager_functions(mistake, words):
    @tegula.jit
    def eager(A):
        n = A.shape[0] if mistake == "early" else T.const("n")
        A: T.Tensor(n * 2 if mistake == "derived" else n)
        B = T.empty(n)
        with T.Kernel(1):
            T.clear(B)
        return {"dropped": None, "input": (B, A)}[mistake]

    with pytest.raises(tegula.Error, match=f"test_jit.py.*{words}"):
        eager(np.zeros(4, "float32"))


NOTEBOOK = """
import types
import tegula
import tegula.language as T

SIZE, SCALE = 4, 2
settings, table = types.SimpleNamespace(shift=1), {"dtype": "int32"}

@T.macro
def term(i):
    return i * SCALE

@T.macro
def other_term(i):
    return -i

def value(i):
    return term(i) + settings.shift

@tegula.jit(target="cpu")
def eager(X):
    X: T.Tensor((SIZE,), table["dtype"])
    with T.Kernel(1):
        for i in T.Parallel(4):
            X[i] = value(i)
"""


def test_an_edited_global_or_macro_is_traced_again(tmp_path):
    (tmp_path / "notebook.py").write_text(NOTEBOOK)
    names = runpy.run_path(str(tmp_path / "notebook.py"))["value"].__globals__
    eager, x = names["eager"], np.zeros(4, "int32")
    eager(x)
    assert x.tolist() == [1, 3, 5, 7]
    names["SCALE"] = 10
    eager(x)
    assert x.tolist() == [1, 11, 21, 31]
    seen = [str(eager.get_tir())]
    for edit in ["SCALE = 10.0", "SIZE = 5", "settings.shift = 7", "table['dtype'] = 'int8'", "term = other_term"]:
        exec(edit, names)
        assert str(eager.get_tir()) not in seen, edit
        seen.append(str(eager.get_tir()))
    program = eager.get_tir()
    exec("X = i = SCALE = settings.unused = table['unused'] = 0; del SIZE", names)
    assert eager.get_tir() is program


def test_an_edited_closure_value_is_traced_and_tuned_again():
    @tegula.jit(out_idx=0, target="cpu")
    def constant(unused=0):
        return filler(value)

    tuned = tegula.autotune(configs=[{"unused": 1}], warmup=0, rep=0)(constant)
    for value in (3, 4):
        assert constant()().tolist() == tuned()().tolist() == [value] * 4
        assert constant() is constant() and tuned() is tuned()


def test_an_edit_behind_a_lambda_a_method_or_an_argument_is_traced_again():
    class Base:
        def inherited(self):
            return value

    class Settings(Base):
        scale = 0
        static, bound = staticmethod(lambda: value), classmethod(lambda kind: kind.scale)
        computed = property(lambda self: self.own)

        def inherited(self):
            return super().inherited()

        def __call__(self):
            return self.scale

    settings = Settings()
    readers = [
        lambda: value,
        lambda: settings.scale,
        lambda: Settings.static(),
        lambda: Settings.bound(),
        lambda: settings.computed,
        lambda: Settings().inherited(),
        settings,
        settings.static,
        functools.partial(lambda shift: value + shift, 0),
    ]

    def naming(read):
        return tegula.jit(lambda: filler(read()))

    named, taking = [naming(read) for read in readers], tegula.jit(lambda read, unused=0: filler(read()), target="cpu")
    tuned = tegula.autotune(configs=[{"unused": 1}], warmup=0, rep=0)(taking)
    for value in (1000, 2000):
        Settings.scale = settings.own = value
        programs = [function.get_tir() for function in named] + [taking.get_tir(read) for read in readers]
        assert {str(program) for program in programs} == {str(filler(value))}
        assert str(value) in tuned(settings).kernel_source and tuned(settings) is tuned(settings)
    Settings.scale = settings.own = int("2000")  # Another object, but no change.
    assert programs == [function.get_tir() for function in named] + [taking.get_tir(read) for read in readers]


def check_that_it_follows(read, edit):
    """`read` gives what `edit` was last given."""
    function = tegula.jit(lambda: filler(read()))
    for value in (2, 3):
        edit(value)
        assert str(function.get_tir()) == str(filler(value))
        assert function.get_tir() is function.get_tir()


def test_an_edited_slot_or_private_attribute_is_traced_again():
    class _Base:
        __slots__ = ("__hidden", "scale")
        __shared = 0

        def hidden(self):
            return self.__hidden

        def shared(self):
            return (lambda: self.__shared)()

    class Layer(_Base):
        @tegula.jit(target="cpu")
        def run(self, A):
            A: T.Tensor(1, "int32")
            with T.Kernel(1):
                A[0] = self.scale * 10 + self.__own

    layer, settings = Layer(), dataclasses.make_dataclass("Settings", ["scale"], slots=True)(0)
    pair = collections.namedtuple("Pair", ["first", "second"])(0, settings)
    check_that_it_follows(lambda: settings.scale, functools.partial(setattr, settings, "scale"))
    check_that_it_follows(lambda: pair.second.scale, functools.partial(setattr, settings, "scale"))
    check_that_it_follows(lambda: pair[1].scale, functools.partial(setattr, settings, "scale"))
    check_that_it_follows(layer.hidden, functools.partial(setattr, layer, "_Base__hidden"))
    check_that_it_follows(layer.shared, functools.partial(setattr, _Base, "_Base__shared"))
    for layer.scale, layer._Layer__own in [(1, 2), (3, 2), (3, 4)]:
        layer.run(out := np.zeros(1, "int32"))
        assert out[0] == layer.scale * 10 + layer._Layer__own


def test_an_edited_entry_is_traced_again():
    entries, items, user = {"data": 0}, [0, 0], collections.UserDict()
    chain, proxy = collections.ChainMap({}, entries), types.MappingProxyType(user)
    check_that_it_follows(lambda: items[0], functools.partial(items.__setitem__, 0))
    check_that_it_follows(lambda: items[-1], items.append)
    check_that_it_follows(lambda: entries[1, "a"], functools.partial(entries.__setitem__, (1, "a")))
    check_that_it_follows(lambda: user.data and user["data"], lambda value: user.update(data=value))
    check_that_it_follows(lambda: user["data"] * bool(user.data), lambda value: user.update(data=value))
    check_that_it_follows(lambda: proxy["data"], lambda value: setattr(user, "data", {"data": value}))
    check_that_it_follows(lambda: chain["data"], lambda value: entries.update(data=value))
    check_that_it_follows(lambda: chain["data"], lambda value: chain.maps.insert(0, {"data": value}))


def test_an_edit_behind_an_alias_a_computed_key_or_a_method_is_traced_again():
    entries, nested, items, table = {"a": 0}, {"inner": [0]}, [0, 0], np.zeros(10_000, "int32")
    settings, key = types.SimpleNamespace(size=0, steps=0), "a"

    def size_of(holder):
        return holder.size

    check_that_it_follows(lambda: entries.get("a"), lambda value: entries.update(a=value))
    check_that_it_follows(lambda: entries[key], lambda value: entries.update(a=value))
    check_that_it_follows(lambda: nested.get("inner")[0], functools.partial(nested["inner"].__setitem__, 0))
    check_that_it_follows(lambda: sum(items), functools.partial(items.__setitem__, 1))
    check_that_it_follows(lambda: int(table[9_000]), functools.partial(table.__setitem__, 9_000))
    check_that_it_follows(lambda: size_of(settings), functools.partial(setattr, settings, "size"))
    check_that_it_follows(lambda: getattr(settings, key * 2), functools.partial(setattr, settings, "aa"))

    function = tegula.jit(lambda: filler(size_of(settings)))
    program = function.get_tir()
    settings.steps += 1  # No function names it.
    assert function.get_tir() is program


def test_the_environment_optional_attributes_and_forwarded_ones_are_watched(monkeypatch):
    class Module:
        __module__ = "collections"  # It stands for a library's class, whose code is not followed.

        def __getattr__(self, name):
            return self.parts[name]

    settings, module = types.SimpleNamespace(), Module()
    module.parts = {"inner": types.SimpleNamespace(size=0)}

    def set_variable(value):
        monkeypatch.setenv("TILE", str(value))

    def set_late(value):
        vars(settings).update({"late": value} if value != 2 else {})

    check_that_it_follows(lambda: int(os.environ.get("TILE", "0")), set_variable)
    check_that_it_follows(lambda: int(os.getenv("TILE")), set_variable)
    check_that_it_follows(lambda: getattr(settings, "late", 2), set_late)
    check_that_it_follows(lambda: module.inner.size, functools.partial(setattr, module.inner, "size"))


def test_settings_that_are_made_on_first_use_are_watched():
    class Settings:
        size = 2
        parts = functools.cached_property(lambda self: [2])

        def __getitem__(self, _):
            return self.size

    def current():
        nonlocal shared
        if shared is None:
            shared = {"size": 2}
        return shared

    def replace(value):
        nonlocal shared
        shared = {"size": value}

    def follows(read, edit):
        """The first trace makes the settings."""
        check_that_it_follows(read, lambda value: value == 2 or edit(value))

    shared, entries, settings = None, {}, Settings()
    follows(lambda: current()["size"], replace)
    shared = None
    follows(lambda: current()["size"], lambda value: current().update(size=value))
    follows(lambda: entries.setdefault("size", 2), lambda value: entries.update(size=value))
    follows(lambda: settings.parts[0], lambda value: settings.parts.insert(0, value))
    follows(lambda: settings[0], functools.partial(setattr, settings, "size"))
    for most in (None, 4):
        cached = functools.lru_cache(most)(lambda: Settings())
        follows(lambda: cached().size, lambda value: setattr(cached(), "size", value))  # noqa: B023


def test_threads_contexts_inner_imports_and_any_use_of_the_environment_are_watched(monkeypatch, tmp_path):
    def imported():
        import tile_settings

        return tile_settings.SIZE

    def imported_from():
        from tile_settings import SIZE as size

        return size

    def variable(name):
        return int(os.environ[name]) if name in os.environ else 2

    local, context, settings = threading.local(), contextvars.ContextVar("size"), types.SimpleNamespace(size=2)
    check_that_it_follows(lambda: local.size, functools.partial(setattr, local, "size"))
    check_that_it_follows(lambda: context.get(), context.set)
    check_that_it_follows(lambda: getattr(settings, "size", 3), lambda value: value == 2 or delattr(settings, "size"))
    check_that_it_follows(lambda: variable("TI" + "LE"), lambda value: value == 2 or monkeypatch.setenv("TILE", "3"))
    (tmp_path / "tile_settings.py").write_text("SIZE = 2")
    monkeypatch.syspath_prepend(tmp_path)
    for read in (imported, imported_from):
        check_that_it_follows(read, lambda value: value == 2 or setattr(sys.modules["tile_settings"], "SIZE", value))
        del sys.modules["tile_settings"]


def test_a_special_method_is_watched_only_if_something_may_call_it():
    class History:
        width, length = 4, 2

        def __len__(self):
            return self.length

        def __iter__(self):
            return iter([self.length])

    def measured(value):
        return len(value)

    def unpacked(value):
        (size,) = value
        return size

    history = History()
    function = tegula.jit(lambda given: filler(given.width))
    program = function.get_tir(history)
    history.length += 1
    assert function.get_tir(history) is program
    edit = functools.partial(setattr, history, "length")
    check_that_it_follows(lambda: measured(history), edit)
    check_that_it_follows(lambda: unpacked(history), edit)
    check_that_it_follows(lambda: collections.deque(history).pop(), edit)
    check_that_it_follows(lambda: 3 if history else 2, lambda value: edit(value - 2))


def test_an_eviction_from_a_cache_is_no_change_but_an_edit_after_it_is():
    settings, traces = functools.lru_cache(2)(lambda size: {"size": size}), []
    function = tegula.jit(lambda size: traces.append(size) or filler(settings(size)["size"]))
    for size in (1, 2, 3) * 3:
        settings(size)
        function.get_tir(size)
    assert traces == [1, 2, 3]
    settings(1), settings(2)
    settings(3)["size"] = 5
    assert str(function.get_tir(3)) == str(filler(5))
    settings.cache_clear()
    assert str(function.get_tir(3)) == str(filler(3))


def test_an_environment_variable_that_a_closure_names_is_watched_alone(monkeypatch):
    name = "TILE"
    check_that_it_follows(lambda: int(os.environ.get(name)), lambda value: monkeypatch.setenv(name, str(value)))
    function = tegula.jit(lambda: filler(int(os.environ.get(name))))
    program = function.get_tir()
    monkeypatch.setenv("OTHER_TILE", "5")
    assert function.get_tir() is program
    name = "OTHER_TILE"
    assert str(function.get_tir()) == str(filler(5))


def test_functions_that_fill_one_cache_are_outdated_only_by_an_edit_of_it():
    known, traces = {}, []

    def squared(size):
        if size not in known:
            known[size] = size * size
        return known[size]

    first, second = (tegula.jit(lambda size: traces.append(size) or filler(squared(size))) for _ in range(2))
    for function, size in [(first, 2), (second, 3)] * 2:
        function.get_tir(size)
        squared(10 + len(known))
    assert traces == [2, 3]
    known[2] = 5
    assert str(first.get_tir(2)) == str(filler(5))


@pytest.mark.parametrize("tuned", [False, True])
def test_arguments_that_are_equal_differ_by_the_attributes_that_are_read(tuned):
    @dataclasses.dataclass(slots=True)
    class Uncompared:
        size: int = dataclasses.field(compare=False)
        calls: int = dataclasses.field(compare=False, default=0)

    @dataclasses.dataclass
    class Derived:
        given: dataclasses.InitVar[int]

        def __post_init__(self, given):
            self.hidden = given

        size = property(lambda self: self.hidden)

    class Entries(dict):
        def __init__(self, size):
            self.size = size

    function = tegula.jit(lambda settings, unused=0: filler(settings.size), out_idx=0, target="cpu")
    function = tegula.autotune(configs=[{"unused": 1}], warmup=0, rep=0)(function) if tuned else function
    for kind in (Uncompared, Derived, Entries):
        assert [function(kind(size))()[0] for size in (2, 3, 2)] == [2, 3, 2]
    assert function(Uncompared(2, calls=1)) is function(Uncompared(2, calls=2))


def test_functions_that_add_to_one_log_do_not_outdate_each_other():
    log = []
    first, second = (tegula.jit(lambda: log.append(1) or filler(len(log) * 0)) for _ in range(2))
    for function in (first, second, first, second):
        function.get_tir()
    assert len(log) == 2


def test_an_array_that_compares_by_identity_is_no_compile_time_value():
    class Tensor:
        __dlpack__ = None

    with pytest.raises(tegula.Error, match=r"`value` is a Tensor.*\n.*annotate it"):
        tegula.jit(filler).get_tir(Tensor())


@pytest.mark.parametrize("tuned", [False, True])
def test_a_method_does_not_keep_its_object_alive(tuned):
    def scaled(self, unused=0):
        return filler(self.part.factor + self.weight.shape[0])

    method = tegula.jit(scaled, target="cpu")
    method = tegula.autotune(configs=[{"unused": 1}], warmup=0, rep=0)(method) if tuned else method
    layer = type("Layer", (), {"scaled": method})()
    layer.weight, layer.part = np.zeros(4), type("Part", (), {})()
    layer.part.factor, layer.part.parent = 2, layer
    assert layer.scaled() is layer.scaled()
    weight = weakref.ref(layer.weight)
    del layer
    gc.collect()
    assert weight() is None


def test_kernels_and_jit_functions_can_be_pickled():
    unnamed = tegula.jit(filler, target="cpu", out_idx=0)
    tuned = tegula.autotune(configs=[{"value": 3}], warmup=0, rep=0)(unnamed)
    function, other, tuner, kernel = pickle.loads(pickle.dumps([affine, unnamed, tuned, tuned()]))
    assert function is affine and kernel.config == {"value": 3}
    assert other(3)().tolist() == tuner()().tolist() == kernel().tolist() == [3] * 4
    with pytest.raises(tegula.Error, match="simulated"):
        pickle.dumps(tegula.compile(filler(3), target="cuda:sm_80", simulate=True))


def test_a_const_size_of_a_packed_tensor_counts_elements():
    @tegula.jit(target="cpu")
    def unpack(W):
        rows, columns = T.const("rows, columns")
        W: T.Tensor((rows, columns), T.int4)
        Y = T.empty((rows, columns), T.int8)
        with T.Kernel(1):
            T.copy(W, Y)
        return Y

    assert unpack(np.full((3, 4), 0x21, "uint8")).tolist() == [[1, 2] * 4] * 3
    assert unpack.get_tir(T.Tensor((3, 8), T.int4)) is unpack.get_tir(np.zeros((3, 4), "uint8"))


def test_a_function_under_a_cell_magic_has_its_source(monkeypatch):
    """IPython keeps such a cell only as a call of the magic, and compiles its body under a name of its own."""
    cell = "@T.prim_func\ndef main(Y: T.Tensor(4)):\n    with T.Kernel(1):\n        T.fill(Y, 7)\n"
    line = f"get_ipython().run_cell_magic('time', '', {cell!r})\n"
    shell = types.SimpleNamespace(transform_cell=str)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(linecache.cache, "<cell>", (len(line), None, [line], "<cell>"))
    exec(compile(cell, "<timed exec>", "exec"), names := {"T": T})
    assert str(names["main"]).partition("#")[0] == str(filler(7)).partition("#")[0]


def test_only_the_trace_runs_a_mappings_own_code():
    reads = []

    class Fresh(collections.UserDict):
        def __getitem__(self, key):
            reads.append(key)
            return [1]

    fresh = Fresh(a=0)
    chain, proxy = collections.ChainMap(fresh), types.MappingProxyType(fresh)
    function = tegula.jit(lambda: filler(fresh["a"][0] + chain["a"][0] + proxy["a"][0]))
    assert function.get_tir() is function.get_tir() and len(reads) == 3


@pytest.mark.parametrize(
    "body",
    [
        "return (lambda size: size)(size)",
        "return (lambda size=size: size)()",
        "return (lambda *, box=box: box.size)()",
        "return [size for size in [size]][0]",
        "{size: 0 for size in range(2)}; return size",
        "def inner(size): pass\n return size",
        "def inner(): size = 0\n return size",
        "size = 0\n def inner():\n  global size\n  return size\n return inner()",
        "class Inner: size = size\n return Inner.size",
        "class Inner:\n  size = 0\n  def get(self): return size\n return Inner().get()",
        "class Inner:\n  def get(self): return __size\n return Inner().get()",
        "return default.size",
        pytest.param("return size" + " + 0" * 490, id="deep"),
    ],
)
def test_a_name_is_hidden_only_in_the_scope_that_binds_it(body, tmp_path):
    (tmp_path / "notebook.py").write_text(f"class box: size = 0\ndef read(default=box):\n {body}\n")
    read = runpy.run_path(str(tmp_path / "notebook.py"))["read"]

    def edit(value):
        read.__globals__.update(size=value, _Inner__size=value)
        read.__globals__["box"].size = value

    check_that_it_follows(read, edit)


def test_a_global_is_not_watched_for_a_local_of_its_name(monkeypatch):
    @tegula.jit
    def constant():
        [last := item for item in range(3)]
        return filler((lambda value: value + last)(1))

    program = constant.get_tir()
    for name in ("last", "item", "value"):
        monkeypatch.setitem(globals(), name, 0)
    assert constant.get_tir() is program


def test_an_annotation_in_quotes_follows_arguments_and_globals(monkeypatch):
    class Settings:
        rows = 2

    @tegula.jit
    def eager(A: "T.Tensor((settings.rows, COLUMNS))", settings):  # noqa: F821
        with T.Kernel(1):
            T.clear(A)

    settings, programs = Settings(), set()
    for settings.rows, columns in [(2, 4), (3, 4), (3, 5)]:
        monkeypatch.setitem(globals(), "COLUMNS", columns)
        programs.add(str(eager.get_tir(settings=settings)))
    assert len(programs) == 3


def scaling(settings):
    def decorator(function):
        @functools.wraps(function)
        def wrapper(A, value, *, shift=0):
            return function(A, value * settings.factor + shift)

        return wrapper

    return decorator


def test_decorators_run_around_the_traced_body_and_are_watched():
    settings = types.SimpleNamespace(factor=0)

    @T.macro
    @scaling(settings)
    @functools.lru_cache
    @scaling(settings)
    def put(A, value):
        if A[0] == 0:
            A[0] = value

    @tegula.jit(target="cpu")
    def inlining(A: T.Tensor(1, "int32"), value):
        with T.Kernel(1):
            put(A, value, shift=1)

    @tegula.jit(target="cpu")
    @scaling(settings)
    def eager(A, value=7):
        n = T.const("n")
        A: T.Tensor(n, "int32")
        with T.Kernel(1):
            A[0] = value

    @tegula.jit(target="cpu", out_idx=0)
    @scaling(settings)
    def lazy(_, value):
        return filler(value)

    def result(function, *arguments):
        function(out := np.zeros(1, "int32"), *arguments)
        return out[0]

    for factor in (10, 3):
        settings.factor = factor

        @T.prim_func
        @scaling(settings)
        def main(A: T.Tensor(1, "int32"), value: T.int32):
            with T.Kernel(1):
                A[0] = value

        assert result(inlining, 2) == (2 * factor + 1) * factor
        assert result(eager, 2) == result(tegula.compile(main, target="cpu"), 2) == lazy(0, 2)()[0] == 2 * factor
        assert result(eager) == result(eager.compile(n=1)) == 7 * factor
        assert lazy(0, 2) is lazy(0, 2)


def test_a_wrapper_sees_the_call_as_it_is_spelled_and_keeps_its_state():
    names = []

    def with_default(function):
        def forward(*arguments, **keywords):
            names.append(function.__name__)
            return function(*arguments, **keywords)

        @functools.wraps(function)
        def wrapper(*arguments, **keywords):
            wrapper.calls += 1
            return forward(*arguments, **{"value": 5} | keywords)

        wrapper.calls = 0
        return wrapper

    @tegula.jit(target="cpu")
    @with_default
    def eager(value=1):
        Y = T.empty(1, "int32")
        with T.Kernel(1):
            Y[0] = value
        return Y

    assert [eager()[0], eager(value=1)[0], eager()[0]] == [5, 1, 5]
    assert names == ["eager"] * 2 and eager.func.calls == 2


def test_what_a_wrapper_reads_of_an_argument_is_watched():
    def unpacking(function):
        return functools.wraps(function)(lambda settings: function(settings.value))

    class Settings:
        pass

    settings, function = Settings(), tegula.jit(unpacking(filler))
    for settings.value in (2, 3):
        assert str(function.get_tir(settings)) == str(filler(settings.value))


def test_a_wrapper_that_cannot_be_run_is_refused():
    class Timed:
        def __init__(self, function):
            functools.update_wrapper(self, function)

        def __call__(self, *arguments):
            return self.__wrapped__(*arguments)

    def main(Y: T.Tensor(4)):
        with T.Kernel(1):
            T.fill(Y, 1)

    plain = str(T.prim_func(main))
    with pytest.raises(tegula.Error, match=r"test_jit.py.*`Timed` around `main` cannot be run"):
        T.prim_func(Timed(main))
    for transparent in (staticmethod, functools.cache, T.macro, tegula.jit):
        assert str(T.prim_func(transparent(main))) == plain


def test_a_deep_copy_shares_programs_and_kernels():
    function = tegula.jit(lambda value: filler(value), target="cpu")
    tuned = tegula.autotune(configs=[{"value": 1}], warmup=0, rep=0)(function)
    held = [function, function(1), tuned, tuned(), filler(1), tegula.lower(filler(1), "cpu")]
    assert copy.deepcopy(held) == held


def test_what_a_trace_assigns_does_not_outdate_it():
    counts, current, total = {"traces": 0}, types.SimpleNamespace(value=0), 0

    def count():
        nonlocal total
        total += 1

    @tegula.jit
    def constant(value):
        count()
        counts["traces"] = counts["traces"] + 1
        current.value = value
        return filler(current.value + 0 * total)

    programs = [constant.get_tir(value) for value in (1, 2, 1, 2)]
    assert programs[0] is programs[2] and programs[1] is programs[3]
    assert counts["traces"] == total == 2


def test_one_as_an_integer_a_float_and_a_bool_differ_inside_other_arguments():
    Settings = dataclasses.make_dataclass("Settings", ["value"], frozen=True)

    @tegula.jit
    def constant(settings):
        return filler(1)

    values = [Settings(1), Settings(1.0), Settings(True), np.float32(0), -np.float32(0), (1,), (True,), {"a": 1.0}]
    assert len({id(constant.get_tir(value)) for value in [*values, Settings(1), np.float32(0)]}) == len(values)


def test_tracing_does_not_keep_its_callers_arrays_alive():
    def caller():
        array = np.zeros(4)
        tegula.lower(filler(1))
        return weakref.ref(array)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()


def test_a_new_array_of_the_same_shape_or_a_count_of_traces_outdates_nothing():
    class Layer:
        weight = np.zeros(4, "float32")

        @tegula.jit(target="cpu")
        def kernel(self, counts):
            size = self.weight.shape[0] + 0 * counts.traces
            vars(counts).update(traces=counts.traces + 1)

            @T.prim_func
            def main(A: T.Tensor(size)):
                with T.Kernel(1):
                    T.clear(A)

            return main

    class Counts:
        traces = 0

    layer, counts = Layer(), Counts()
    layer.weight, counts.traces = np.ones(4, "float32"), 0
    first = layer.kernel(counts)
    layer.weight = np.ones(4, "float32")
    assert layer.kernel(counts) is first and counts.traces == 1
    layer.weight = np.ones(5, "float32")
    assert layer.kernel(counts) is not first
