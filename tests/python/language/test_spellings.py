"""TVM's spellings of statements, operators and annotations, returns, and the tile schedulers."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import on_host


def store_sign(x, Y, place):
    with T.If(x < 0):
        with T.Then():
            Y[place] = -1
        with T.Else(), T.If(T.likely(x > 0)), T.Then():
            Y[place] = 1


def test_blocks_and_statements_as_calls(compile_for):
    @T.prim_func
    def main(X: T.Tensor[4, T.int32], Y: T.Tensor[(8,), T.int32]):
        with T.Kernel(1, threads=32), T.sblock("all"):
            T.reads(X[0:4])
            T.writes(Y[0:8])
            T.clear(Y)
            for i in T.Parallel(4):
                store_sign(X[i], Y, i)
            count, total = T.alloc_var("int32"), T.alloc_var("int32")
            first = T.bind(X[0])
            with T.While(count < 100):
                count += 1
                if count % 2 == 0:
                    T.continue_loop()
                if count > 7:
                    T.break_loop()
                total += count
            T.sync_threads()
            with T.Assert(total > 0, "nothing was summed"):
                T.buffer_store(Y, total, [4])
            T.buffer_store(Y, T.meta_var(7), [5], predicate=first > 0)
            T.buffer_store(Y, 7, 6, predicate=first < 0)
            T.evaluate(T.atomic_add(Y[7], T.launch_thread("threadIdx.x", 32)))

    y = compile_for(main, -1)(np.array([-5, 0, 2, 9], "int32"))
    assert y.tolist() == [-1, 0, 1, 1, 16, 0, 7, sum(range(32))]


def test_sides_out_of_place_are_refused():
    with pytest.raises(tegula.Error, match=r"test_spellings.py:\d+: T.Else is out of place"):

        @T.prim_func
        def main(X: T.Tensor(1)):
            with T.Kernel(1), T.If(X[0] > 0), T.Else():
                X[0] = 1


def test_operators_as_calls(compile_for):
    operators = [T.Add, T.Sub, T.Mul, T.Div, T.Mod, T.FloorDiv, T.FloorMod, T.Min, T.Max]
    operators += [T.EQ, T.NE, T.LT, T.LE, T.GT, T.GE]

    @T.prim_func
    def main(a: T.int32, address: T.Ptr("float32"), Y: T.Tensor(24, "float32")):
        with T.Kernel(1, threads=1):
            two = T.IntImm("int64", 2)
            assert isinstance(two, T.IntImm) and not isinstance(a, T.IntImm) and two.value == 2
            half = T.FloatImm("float64", 0.5)
            assert isinstance(half, T.FloatImm) and half.value == 0.5 and T.StringImm("x") == "x"
            others = [T.Div(a, half), T.Mod(a, 4.0), T.boolean(a), T.isnullptr(address), T.tvm_thread_invariant(a)]
            x = T.Var("x", "int32")
            others += [T.Let(x * x, where={x: a + 1}), T.call_intrin("int32", "tirx.floor", a * 0.5)]
            launch = T.KernelLaunchFrame.Current()
            others += [
                launch.num_threads + launch.get_block_extent(0),
                T.is_f8f6f4_family(T.get_tvm_dtype("float8_e5m2")),
            ]
            for place, value in enumerate([*(each(a, two) for each in operators), *others]):
                Y[place] = value

    expected = [-5, -9, -14, -3, -1, -4, 1, -7, 2, 0, 1, 1, 1, 0, 0, -14, -3, 1, 1, -7, 36, -4, 2, 1]
    assert compile_for(main, -1)(-7, 0).tolist() == expected


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_functions_that_are_made_of_others(compile_for, dtype):
    sizes = [0, np.finfo(dtype).smallest_subnormal, 1, 1 + np.finfo(dtype).eps, 3, np.finfo(dtype).max, np.inf]
    x, y = (grid.ravel().astype(dtype) for grid in np.meshgrid(*[[*sizes, *-np.array(sizes), np.nan]] * 2))

    @T.prim_func
    def main(X: T.Tensor(x.size, dtype), Y: T.Tensor(x.size, dtype), Z: T.Tensor((6, x.size), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(x.size):
                a, b = X[i], Y[i]
                Z[0, i], Z[1, i], Z[2, i] = T.nextafter(a, b), T.clamp_symmetric(a, T.fabs(b)), T.fabs(a)
                Z[3, i], Z[4, i], Z[5, i] = T.fmul(a, b), T.fma(a, b, -T.fmul(a, b)), T.fast_rcp(a)

    found = compile_for(main, -1)(x, y)
    with np.errstate(all="ignore"):
        rest = (x.astype("float64") * y - x * y).astype(dtype)
        np.testing.assert_array_equal(found[:5], [np.nextafter(x, y), np.clip(x, -abs(y), abs(y)), abs(x), x * y, rest])
        np.testing.assert_allclose(found[5], 1 / x, rtol=np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


def test_annotations_by_subscript_and_tensors_at_addresses(compile_for):
    rows, step = T.Var("rows", "int32"), T.SizeVar("step", "int32")

    @T.macro
    def double(place: T.Var, factor: T.Var):
        place *= factor

    @T.prim_func
    def main(X: T.StridedTensor[(rows, 2), (step, 1), T.int32], address: T.handle, Y: T.Tensor[2, 4]):
        with T.Kernel(1, threads=1):
            assert isinstance(X, T.Tensor) and isinstance(rows, T.Var) and not isinstance(rows + 1, T.Var)
            scratch = T.decl_buffer((4,), "float32", scope="local")
            pairs = T.decl_buffer((2, 2), "float32", data=scratch.data, strides=(2, 1))
            first = T.make_tensor_from_addr(address, (2,), "int32")
            second = T.Tensor.from_ptr(address + 8, (2,), "int32")
            for k in range(2):
                pairs[0, k], pairs[1, k] = first[k], second[k]
                Y[0, k], Y[0, 2 + k] = X[0, k], X[rows - 1, k]
            double(scratch[3], 2)
            T.copy(scratch, Y[1, :])

    if compile_for.keywords["target"] != "cpu" and not compile_for.keywords.get("simulate"):
        pytest.skip("a GPU cannot follow an address on the host")
    x, table = np.arange(12, dtype="int32").reshape(3, 4), np.arange(20, 24, dtype="int32")
    assert compile_for(main, -1)(x[:, :2], table.ctypes.data).tolist() == [[0, 1, 8, 9], [20, 21, 22, 46]]


def test_a_prim_func_may_make_its_outputs(compile_for):
    @T.prim_func
    def main(A):
        A: T.Tensor[[4], T.int32]
        B = T.empty([4], T.int32)
        with T.Kernel(1):
            for i in T.Parallel(4):
                B[i] = A[i] + 1
        return B

    assert compile_for(main)(np.arange(4, dtype="int32")).tolist() == [1, 2, 3, 4]


def test_whole_blocks_return(compile_for):
    @T.prim_func
    def main(Stop: T.Tensor(6, "int32"), Y: T.Tensor((6, 64), "int32")):
        with T.Kernel(6, threads=64) as block:
            tile = T.alloc_shared(64, "int32")
            T.fill(Y[block, :], 1)
            if block == 0:
                T.thread_return()
            if Stop[block] == 1:
                T.fill(Y[block, :], 2)
                T.thread_return()
                T.fill(Y[block, :], -1)
            for k in range(3):
                T.fill(tile, 10 + k)
                T.copy(tile, Y[block, :])
                if Stop[block] != 2 + k:
                    pass
                else:
                    T.thread_return()
            T.fill(Y[block, :], 3)

    y = compile_for(main, -1)(np.arange(6, dtype="int32"))
    assert y.tolist() == [[value] * 64 for value in (1, 2, 10, 11, 12, 3)]


def test_threads_that_return_let_the_others_pass_barriers(compile_for):
    @T.prim_func
    def main(n: T.int32, Y: T.Tensor((3, 128), "int32")):
        with T.Kernel(1, threads=128):
            thread, shared = T.get_thread_binding(), T.alloc_shared(128, "int32")
            T.clear(Y)
            T.sync_threads()
            if thread >= 96:
                T.thread_return()
            T.fill(Y[0, :], 5)
            if thread >= n:
                T.thread_return()
            shared[thread] = thread
            T.sync_threads()
            Y[1, thread] = shared[n - 1 - thread]
            for k in range(4):
                if thread % 8 == k:
                    T.thread_return()
                T.sync_threads()
                Y[2, thread] += 1

    threads = np.arange(128)
    expected = [np.full(128, 5), *np.where(threads < 70, [69 - threads, np.minimum(threads % 8, 4)], 0)]
    np.testing.assert_array_equal(on_host(compile_for(main, -1)(70)), expected)


@pytest.mark.parametrize("nested", [False, True])
def test_a_tile_operation_cannot_follow_a_return_of_some_threads(nested):
    with pytest.raises(tegula.Error, match=r"(?s)test_spellings.py:\d+: .*tile operation"):

        @T.prim_func
        def main(n: T.int32, Y: T.Tensor(64)):
            with T.Kernel(1, threads=64):
                if n > 0 if nested else True:
                    if T.get_thread_binding() >= n:
                        T.thread_return()
                T.clear(Y)


@pytest.mark.parametrize(("column_major", "panel", "cluster"), [(True, 2, 1), (False, 3, 2)])
def test_a_scheduler_visits_each_tile_in_its_order(compile_for, column_major, panel, cluster):
    rows, columns = T.ceildiv(7, cluster), 5

    @T.prim_func
    def main(Y: T.Tensor((rows, columns, 2), "int32")):
        with T.Kernel(3 * cluster, threads=1) as block:
            tiles = T.PersistentTileScheduler(7, 5, 3, panel, column_major, cluster)
            tiles.init(block // cluster)
            while tiles.valid():
                if block % cluster == 0:
                    Y[tiles.m_idx, tiles.n_idx, 0] = tiles.linear_idx
                    Y[tiles.m_idx, tiles.n_idx, 1] = tiles.current_iter
                tiles.next_tile()

    y = compile_for(main, -1)()
    points = [(m, n) for m in range(rows) for n in range(columns)]
    points.sort(key=lambda at: (at[1] // panel, at[0], at[1]) if column_major else (at[0] // panel, at[1], at[0]))
    assert [y[point].tolist() for point in points] == [[place, place // 3] for place in range(len(points))]


def test_a_scheduler_of_ones_own(compile_for):
    @T.meta_class
    class Triangle(T.BaseTileScheduler):
        def __init__(self, side):
            super().__init__(name="triangle")
            self._total_tiles = side * (side + 1) // 2

        def update_current_idx(self, linear_idx):
            self._m_idx[0], self._n_idx[0] = 0, linear_idx
            while self.n_idx > self.m_idx:
                self._n_idx[0] -= self.m_idx + 1
                self._m_idx[0] += 1

        @T.inline
        def mark(self, Y):
            Y[self.m_idx, self.n_idx] = self.linear_idx + 1

    @T.prim_func
    def main(Y: T.Tensor((3, 3), "int32")):
        with T.Kernel(2, threads=1) as block:
            tiles = Triangle(3)
            tiles.init(block)
            while tiles.valid():
                tiles.mark(Y)
                tiles.next_tile(2)

    compile_for(main)(y := np.zeros((3, 3), "int32"))
    assert y.tolist() == [[1, 0, 0], [2, 3, 0], [4, 5, 6]]
