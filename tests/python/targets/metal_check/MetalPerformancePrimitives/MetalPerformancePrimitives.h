// Declarations of matmul2d on cooperative tensors, to go with ../metal_stdlib.
namespace metal {
struct execution_simdgroup;
template <class T>
struct without_space {
  typedef T type;
};
template <class T>
struct without_space<thread T> : without_space<T> {};
template <class T>
using remove_addrspace_t = typename without_space<T>::type;
}  // namespace metal

namespace mpp::tensor_ops {

// C++17 has no template arguments of class type, so it converts to a number.
struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  constexpr matmul2d_descriptor(int, int, int, bool, bool, bool, mode) thread {}
  constexpr operator int() const thread { return 0; }
};

template <class T>
struct cooperative_tensor {
  thread T& operator[](int) thread;
  int get_capacity() const thread;
  uint2 get_multidimensional_index(int) const thread;
};

// Only a tensor's type with no address space has this.
template <class Tensor>
struct element_of;
template <class T>
struct element_of<cooperative_tensor<T>> {};

template <int Shape, class Scope>
struct matmul2d {
  template <class A, class B, class C>
  cooperative_tensor<A> get_left_input_cooperative_tensor() thread;
  template <class A, class B, class C>
  cooperative_tensor<B> get_right_input_cooperative_tensor() thread;
  template <class Left, class Right, class C, int = sizeof(element_of<Left>) + sizeof(element_of<Right>)>
  cooperative_tensor<C> get_destination_cooperative_tensor() thread;
  template <class Left, class Right, class Sums>
  void run(thread Left&, thread Right&, thread Sums&) thread;
};

}  // namespace mpp::tensor_ops
