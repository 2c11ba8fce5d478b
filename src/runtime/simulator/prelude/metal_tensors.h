// Stands in for <MetalPerformancePrimitives/MetalPerformancePrimitives.h>: matmul2d on cooperative tensors.
// TG_TENSOR_CELL, defined before this text, is the simulated chip's function in apple_lanes.h.
namespace metal {
struct execution_simdgroup {};
template <class T>
using remove_addrspace_t = T;
}  // namespace metal

namespace mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  int m, n, k;
  bool transpose_left, transpose_right, relaxed_precision;
  mode matmul_mode;
  constexpr matmul2d_descriptor(int m, int n, int k, bool left = false, bool right = false, bool relaxed = false,
                                mode how = mode::multiply)
      : m(m), n(n), k(k), transpose_left(left), transpose_right(right), relaxed_precision(relaxed), matmul_mode(how) {}
};

// With the shape in which it is stored. Its first contents are not promised, so they are NaN.
template <class T, int Rows, int Columns>
struct cooperative_tensor : tg::Local<T, Rows * Columns / 32> {
  static constexpr int kColumns = Columns;
  struct Coordinates {
    int values[2];
    int operator[](int axis) const { return values[axis]; }
  };

  int get_capacity() const { return Rows * Columns / 32; }
  Coordinates get_multidimensional_index(int index) const {
    const tegula::simulator::Cell cell = tegula::simulator::TG_TENSOR_CELL(checked::lane(), index, Columns);
    return {{cell.column, cell.row}};
  }
};

template <matmul2d_descriptor Shape, class Scope>
struct matmul2d {
  static constexpr int M = Shape.m, N = Shape.n, K = Shape.k;
  static_assert((M == 16 || M == 32) && (N == 16 || N == 32) && (K == 16 || K == 32) && M + N + K > 48,
                "with cooperative inputs, m, n and k are each 16 or 32, and one is 32");
  template <class T, int Rows, int Columns, bool Transposed>
  using Input = cooperative_tensor<T, Transposed ? Columns : Rows, Transposed ? Rows : Columns>;

  template <class A, class B, class C>
  Input<A, M, K, Shape.transpose_left> get_left_input_cooperative_tensor() {
    return {};
  }
  template <class A, class B, class C>
  Input<B, K, N, Shape.transpose_right> get_right_input_cooperative_tensor() {
    return {};
  }
  template <class Left, class Right, class C>
  cooperative_tensor<C, M, N> get_destination_cooperative_tensor() {
    static_assert(Left::kColumns > 0 && Right::kColumns > 0, "these are the types of the tensors");
    return {};
  }

  template <class Left, class Right>
  __attribute__((noinline)) void run(Left& a, Right& b, cooperative_tensor<float, M, N>& c) {
    static_assert(sizeof(a.elements[0]) == 2 && sizeof(b.elements[0]) == 2, "only 16-bit inputs are modelled");
    float left[M * K / 32], right[K * N / 32];
    for (int i = 0; i < M * K / 32; i++) left[i] = float(a.elements[i]);
    for (int i = 0; i < K * N / 32; i++) right[i] = float(b.elements[i]);
    if (Shape.matmul_mode == matmul2d_descriptor::mode::multiply) __builtin_memset(c.elements, 0, sizeof(c.elements));
    checked::multiply<M, N, K>({left, right, c.elements}, [](int operand, int lane, int index) {
      const int columns = operand == 0 ? Left::kColumns : operand == 1 ? Right::kColumns : N;
      const tegula::simulator::Cell cell = tegula::simulator::TG_TENSOR_CELL(lane, index, columns);
      const bool transposed = operand == 0 ? Shape.transpose_left : operand == 1 && Shape.transpose_right;
      return transposed ? tegula::simulator::Cell{cell.column, cell.row} : cell;
    });
  }
};

}  // namespace mpp::tensor_ops
