"""A loop whose layout is the user's: each thread takes four neighbouring floats, which become one 16-byte access."""

import numpy as np

import tegula
import tegula.language as T

ROWS, COLUMNS, THREADS = 16, 64, 128


def place(i, j):
    """The thread that runs iteration (i, j), and its slot there."""
    return i % 8 * 16 + j // 4, i // 8 * 4 + j % 4


@T.prim_func
def double(
    X: T.Tensor((ROWS, COLUMNS), "float32"),
    Y: T.Tensor((ROWS, COLUMNS), "float32"),
    Owner: T.Tensor((ROWS, COLUMNS), "int32"),
):
    with T.Kernel(1, threads=THREADS):
        for i, j in T.Parallel(ROWS, COLUMNS, loop_layout=T.Fragment((ROWS, COLUMNS), forward_fn=place)):
            Y[i, j] = X[i, j] * 2
            Owner[i, j] = T.get_thread_binding()


def main():
    x = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), "float32")
    y, owner = tegula.compile(double, out_idx=[1, 2])(x)
    np.testing.assert_array_equal(y, x * 2)
    np.testing.assert_array_equal(owner, place(*np.indices((ROWS, COLUMNS)))[0])
    print(f"Each iteration ran on the thread that the layout names:\n{owner[:3, :12]}")


if __name__ == "__main__":
    main()
