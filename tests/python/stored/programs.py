"""The programs from which the first release wrote the files beside this one. An edit here orphans those files."""

import tegula.language as T


def rows_of_products(block_rows=64):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(A: T.Tensor((rows, 64), "float16"), scale: T.float32, Y: T.Tensor((rows,), "float32")):
        with T.Kernel(T.ceildiv(rows, block_rows), threads=64) as block:
            a, c = T.alloc_shared((block_rows, 32), "float16"), T.alloc_fragment((block_rows, block_rows), "float32")
            peak = T.alloc_fragment(block_rows, "float32")
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[block * block_rows, k * 32], a)
                T.gemm(a, a, c, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            T.reduce_max(c, peak, dim=1)
            for i in T.Parallel(block_rows):
                Y[block * block_rows + i] = peak[i] * scale

    return main


def teams_and_bulk_copies():
    @T.prim_func
    def main(A: T.Tensor((256, 64), "bfloat16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, out = T.alloc_shared((64, 64), "bfloat16"), T.alloc_shared((64, 64), "float32")
            c = T.alloc_fragment((64, 64), "float32")
            full, free = T.alloc_barrier(128), T.alloc_barrier([128, 1])
            with T.ws(1):
                for k in T.serial(4):
                    T.barrier_wait(free[0], (k + 1) % 2)
                    T.tma_copy(A[k * 64, 0], a, barrier=full, eviction_policy="evict_first")
                    T.barrier_arrive(full)
            with T.ws(0):
                for k in T.serial(4):
                    T.barrier_wait(full, k % 2)
                    T.wgmma_gemm(a, a, c, transpose_A=True, clear_accum=k == 0)
                    T.wait_wgmma(0)
                    T.barrier_arrive(free[0])
                T.copy(c, out)
                T.sync_threads()
                T.tma_copy(out, C)
                T.tma_store_wait()

    return main


def threads_by_hand():
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Count: T.Tensor((4,), "int32"), limit: T.int64):
        with T.Kernel(2, 3, threads=64):
            T.use_swizzle(2, order="column")
            thread, mine = T.get_thread_binding(), T.alloc_local((2,), "int32")
            total = T.alloc_var("int32")
            T.assume(limit > 0)
            for k in T.unroll(2):
                mine[k] = T.shfl_xor(X[thread], 1 + k) + T.shfl_up(X[thread], 1) + T.shfl_down(thread, 2, width=16)
            while total < limit:
                total += (mine[0] >> 1 | mine[1] & 3) + 1
                if total % 7 == 0:
                    break
            T.sync_warp()
            T.sync_threads()
            before = T.atomic_add(Count[0], T.popcount(T.ballot(total > 3)), memory_order="acq_rel", return_prev=True)
            T.atomic_max(Count[1], before)
            T.atomic_store(Count[2], T.atomic_load(Count[3], memory_order="acquire"), memory_order="release")
            T.sync_grid()
            T.device_assert(before >= 0, "negative")
            T.print(before, msg="before")

    return main


def tiles_and_layouts():
    pitch = T.dynamic("pitch")
    layout = T.Fragment((8, 16), lambda i, j: (j * 2 + i // 4, i % 4))

    @T.prim_func
    def main(X: T.StridedTensor((8, 16), (pitch, 1), "float32"), Y: T.Tensor((128,), "float8_e4m3fn")):
        scratch = T.alloc_global((8, 16), "float64")
        with T.Kernel(1, threads=32):
            x, s = T.alloc_fragment((8, 16), "float32"), T.alloc_shared((8, 16), "float32")
            sums = T.alloc_reducer((8,), "float32", op="max")
            T.annotate_layout({x: layout, s: T.Layout((8, 16), lambda i, j: i * 17 + j)})
            T.annotate_safe_value({X: -1})
            T.copy(X, x, coalesced_width=2)
            T.cumsum(x, s, dim=1, reverse=True)
            T.fill(sums, 0)
            for i, j in T.Parallel(8, 16, loop_layout=layout):
                T.reducer_update(sums[i], T.tanh(s[i, j]) / T.ieee_add(T.__exp(x[i, j]), 1.5, "rz"))
            T.finalize_reducer(sums)
            for i, j in T.Parallel(8, 16):
                scratch[i, j] = T.if_then_else(T.isnan(sums[i]), 0, T.hypot(sums[i], T.reinterpret(j, "float32")))
        with T.Kernel(1):
            T.copy(T.reshape(scratch, (128,)), Y)

    return main


def matrices_by_hand():
    @T.prim_func
    def main(A: T.Tensor((16, 16), "float16"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=32):
            a = T.alloc_local((256,), "float16", scope="wmma.matrix_a")
            b = T.alloc_local((256,), "float16", scope="wmma.matrix_b")
            c = T.alloc_local((256,), "float32", scope="wmma.accumulator")
            T.tvm_fill_fragment(c.data, 16, 16, 16, 0, 0)
            T.tvm_load_matrix_sync(a.data, 16, 16, 16, 0, T.address_of(A[0, 0]), 16, "row_major")
            T.tvm_load_matrix_sync(b.data, 16, 16, 16, 0, T.address_of(A[0, 0]), 16, "col_major")
            T.tvm_mma_sync(c.data, 0, a.data, 0, b.data, 0, c.data, 0)
            T.tvm_store_matrix_sync(c.data, 16, 16, 16, 0, T.address_of(C[0, 0]), 16, "row_major")

    return main


ALL = [rows_of_products, teams_and_bulk_copies, threads_by_hand, tiles_and_layouts, matrices_by_hand]
CONFIGS = [{"block_rows": 16}, {"block_rows": 32}]
DEVICE = "cpu on any processor"  # Stands for the device's name, which is part of a tuning file's key.
