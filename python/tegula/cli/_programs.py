"""The tile programs that `tegula selftest` runs on a device and on `cpu`."""

import tegula.language as T
from tegula import sparse

FUNCTIONS = ("exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid", "floor")
CASTS = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8")
# The type of the operands, that of the scales, and how many elements share a scale.
SCALED = {
    "NVFP4": ("float4_e2m1fn", "float8_e4m3fn", 16),
    "MXFP4": ("float4_e2m1fn", "float8_e8m0fnu", 32),
    "MXFP8": ("float8_e4m3fn", "float8_e8m0fnu", 32),
}


def products(sizes, tile, threads, types, is_sparse):
    """A @ B three times: with both operands' rows along K, with neither's, and with A in registers."""
    (M, N, K), (rows, columns, step) = sizes, tile
    a_type, b_type, c_type = types
    kept, span = (2, sparse.get_e_factor(a_type, "int16")) if is_sparse else (1, K)

    @T.macro
    def launch(A, E, B, C, form, turns_a, turns_b, alloc_a):
        with T.Kernel(T.ceildiv(N, columns), T.ceildiv(M, rows), threads=threads) as (x, y):
            a = alloc_a((step // kept, rows) if turns_a else (rows, step // kept), a_type)
            b = T.alloc_shared((columns, step) if turns_b else (step, columns), b_type)
            c = T.alloc_fragment((rows, columns), c_type)
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, step), num_stages=2):
                T.copy(A[k * (step // kept), y * rows] if turns_a else A[y * rows, k * (step // kept)], a)
                T.copy(B[x * columns, k * step] if turns_b else B[k * step, x * columns], b)
                if is_sparse:
                    e = T.alloc_shared((rows, step // span), "int16")
                    T.copy(E[y * rows, k * (step // span)], e)
                    T.gemm_sp(a, e, b, c, turns_a, False, turns_b)
                else:
                    T.gemm(a, b, c, turns_a, turns_b)
            T.copy(c, C[form, y * rows, x * columns])

    @T.prim_func
    def unit(
        A: T.Tensor((M, K // kept), a_type),
        At: T.Tensor((K // kept, M), a_type),
        E: T.Tensor((M, K // span), "int16"),
        B: T.Tensor((K, N), b_type),
        Bt: T.Tensor((N, K), b_type),
        C: T.Tensor((3, M, N), c_type),
    ):
        launch(A, E, Bt, C, 0, False, True, T.alloc_shared)
        launch(At, E, B, C, 1, True, False, T.alloc_shared)
        launch(A, E, Bt, C, 2, False, True, T.alloc_fragment)

    return unit


def exact_product():
    """For `cpu`. It serves every size and type, so it is compiled only once."""
    M, N, K = T.dynamic("M, N, K")

    @T.prim_func
    def reference(A: T.Tensor((M, K), "float64"), B: T.Tensor((K, N), "float64"), C: T.Tensor((M, N), "float64")):
        with T.Kernel(M, N) as (i, j):
            total = T.alloc_var("float64")
            for k in T.serial(K):
                total += A[i, k] * B[k, j]
            C[i, j] = total

    return reference


def scaled_products(size):
    """One for each of SCALED. X holds the operands, and then their scales."""

    @T.prim_func
    def scaled(X: T.Tensor((4, size, size), "float32"), C: T.Tensor((len(SCALED), size, size), "float32")):
        for index, (dtype, scale_dtype, run) in enumerate(SCALED.values()):
            with T.Kernel(1, threads=128):
                a, b = (T.alloc_shared((size, size), dtype) for _ in range(2))
                a_scales, b_scales = (T.alloc_shared((size, size // run), scale_dtype) for _ in range(2))
                c = T.alloc_fragment((size, size), "float32")
                for part, tile in enumerate([a, b, a_scales, b_scales]):
                    T.copy(X[part, 0, 0], tile)
                runs = {"sf_a_granularity_k": run, "sf_b_granularity_k": run}
                T.gemm_blockscaled(a, b, c, a_scales, b_scales, transpose_B=True, clear_accum=True, k_start=0, **runs)
                T.copy(c, C[index, 0, 0])

    return scaled


def tiles(M, N):
    """What passes data between threads: reductions, a scan, a transposition and atomics."""

    @T.prim_func
    def tiles(
        X: T.Tensor((M, N), "float32"),
        Rows: T.Tensor((2, M), "float32"),
        Columns: T.Tensor((N,), "float32"),
        Scanned: T.Tensor((M, N), "float32"),
        Turned: T.Tensor((N, M), "float16"),
        Counts: T.Tensor((16,), "int32"),
    ):
        with T.Kernel(T.ceildiv(M, 16), threads=128) as block:
            x = T.alloc_fragment((16, N), "float32")
            row = T.alloc_fragment((16,), "float32")
            column = T.alloc_fragment((N,), "float32")
            staged = T.alloc_shared((16, N), "float16")
            turned = T.alloc_shared((N, 16), "float16")
            T.copy(X[block * 16, 0], x)
            T.reduce_sum(x, row, dim=1)
            T.copy(row, Rows[0, block * 16])
            T.reduce_max(x, row, dim=1)
            T.copy(row, Rows[1, block * 16])
            T.reduce_sum(x, column, dim=0)
            T.atomic_add(Columns, column)
            T.copy(x, staged)
            T.transpose(staged, turned)
            T.copy(turned, Turned[0, block * 16])
            for i, j in T.Parallel(16, N):
                T.atomic_add(Counts[T.int32(x[i, j]) % 16], 1)
            T.cumsum(x, dim=1)
            T.copy(x, Scanned[block * 16, 0])

    return tiles


def functions(count):
    """A row of Y for each of FUNCTIONS, and one of Rounded for each of CASTS."""

    @T.prim_func
    def functions(
        X: T.Tensor((count,), "float32"),
        Y: T.Tensor((len(FUNCTIONS), count), "float32"),
        Rounded: T.Tensor((len(CASTS), count), "float32"),
    ):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(count):
                for row, name in enumerate(FUNCTIONS):
                    Y[row, i] = getattr(T, name)(X[i])
                for row, dtype in enumerate(CASTS):
                    Rounded[row, i] = T.cast(X[i], dtype)

    return functions
