"""Compiles a softmax for the best device present, and saves it for main.cpp: `python export.py FILE`."""

import sys

import tegula
import tegula.language as T

rows = T.dynamic("rows")


@T.prim_func
def softmax(X: T.Tensor((rows, 256), "float32"), scale: T.float32, Y: T.Tensor((rows, 256), "float32")):
    with T.Kernel(T.ceildiv(rows, 8), threads=128) as block:
        x = T.alloc_fragment((8, 256), "float32")
        row = T.alloc_fragment((8,), "float32")
        T.copy(X[block * 8, 0], x)
        T.reduce_max(x, row)
        for i, j in T.Parallel(8, 256):
            x[i, j] = T.exp((x[i, j] - row[i]) * scale)
        T.reduce_sum(x, row)
        for i, j in T.Parallel(8, 256):
            Y[block * 8 + i, j] = x[i, j] / row[i]


if __name__ == "__main__":
    tegula.compile(softmax, out_idx=-1).save(sys.argv[1])
