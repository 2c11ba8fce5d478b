// The tile language. Write `namespace T = tegula::language;`, and a name means what it does in Python.
//
// The body of a program runs once, as C++, and what it calls here becomes the kernel. So C++'s own `if` and `for` are
// decided and unrolled at that time, and T::If and T::serial run in the kernel.
#pragma once

#include <cstddef>
#include <functional>
#include <type_traits>

#include "tegula/runtime.h"

namespace tegula::v1::language {

inline constexpr DType boolean = DType::Bool, int4 = DType::Int4, uint4 = DType::UInt4, int8 = DType::Int8,
                       int16 = DType::Int16, int32 = DType::Int32, int64 = DType::Int64, uint8 = DType::UInt8,
                       uint16 = DType::UInt16, uint32 = DType::UInt32, uint64 = DType::UInt64,
                       float4_e2m1fn = DType::Float4E2M1, float8_e4m3fn = DType::Float8E4M3,
                       float8_e5m2 = DType::Float8E5M2, float8_e8m0fnu = DType::Float8E8M0, float16 = DType::Float16,
                       bfloat16 = DType::BFloat16, float32 = DType::Float32, float64 = DType::Float64,
                       float8_e4m3fnuz = DType::Float8E4M3Fnuz, float8_e5m2fnuz = DType::Float8E5M2Fnuz;

class Element;
class Variable;

// ---- Scalars.

/// A scalar that is computed when the kernel runs. It keeps the value that it had when it was made.
///
/// An integer is an int32, or an int64 if it must be; a floating-point number is a float32.
class Expr {
 public:
  template <class Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0>
  Expr(Number number, Location where = Location::here()) : Expr(literal(number), where) {}
  Expr(const Element& element, Location where = Location::here());
  Expr(const Variable& variable, Location where = Location::here());
  /// Notes the line, since an operator cannot.
  Expr(const Expr& other, Location where = Location::here());
  /// Renames; it stores nothing. So it is refused in a loop or a branch of the kernel that began since this was made.
  Expr& operator=(Expr other);

 private:
  friend detail::Access;
  struct Node;
  using Literal = std::variant<bool, int64_t, uint64_t, double>;

  template <class Number>
  static Literal literal(Number number) {
    if constexpr (std::is_same_v<Number, bool>) return number;
    if constexpr (std::is_floating_point_v<Number>) return static_cast<double>(number);
    return static_cast<std::conditional_t<std::is_signed_v<Number>, int64_t, uint64_t>>(number);
  }
  Expr(Literal literal, Location where);
  Expr(std::shared_ptr<const Node> node, Location where);

  std::shared_ptr<const Node> node_;
  Location where_;
  int64_t block_;
};

using Exprs = std::vector<Expr>;

Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator*(Expr a, Expr b);
/// On integers, `/` and `%` round toward zero as C++'s do. Python's are `floordiv` and `floormod`.
Expr operator/(Expr a, Expr b);
Expr operator%(Expr a, Expr b);
Expr operator&(Expr a, Expr b);
Expr operator|(Expr a, Expr b);
Expr operator^(Expr a, Expr b);
Expr operator<<(Expr a, Expr b);
Expr operator>>(Expr a, Expr b);
Expr operator==(Expr a, Expr b);
Expr operator!=(Expr a, Expr b);
Expr operator<(Expr a, Expr b);
Expr operator<=(Expr a, Expr b);
Expr operator>(Expr a, Expr b);
Expr operator>=(Expr a, Expr b);
/// In the kernel, `&&` and `||` evaluate their second operand only if they must.
Expr operator&&(Expr a, Expr b);
Expr operator||(Expr a, Expr b);
Expr operator-(Expr a);
Expr operator~(Expr a);
Expr operator!(Expr a);
Expr floordiv(Expr a, Expr b);
Expr floormod(Expr a, Expr b);
Expr ceildiv(Expr a, Expr b);
Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);

/// Evaluates only the chosen side.
Expr if_then_else(const Expr& condition, const Expr& then, const Expr& otherwise, Location where = Location::here());
Expr cast(const Expr& value, DType type, Location where = Location::here());
/// The same bits as another type of that width.
Expr reinterpret(const Expr& value, DType type, Location where = Location::here());
Expr infinity(DType type, Location where = Location::here());
/// The lowest and the highest finite value.
Expr min_value(DType type, Location where = Location::here());
Expr max_value(DType type, Location where = Location::here());
/// Computes `value` once, under that name in the generated code. Without it, each use repeats the expression.
Expr let(const std::string& name, const Expr& value, Location where = Location::here());

/// A mathematical function of the language, by its name: `call("atan2", {y, x})`.
Expr call(const std::string& name, const Exprs& operands, Location where = Location::here());
inline Expr abs(const Expr& x, Location where = Location::here()) { return call("abs", {x}, where); }
inline Expr exp(const Expr& x, Location where = Location::here()) { return call("exp", {x}, where); }
inline Expr exp2(const Expr& x, Location where = Location::here()) { return call("exp2", {x}, where); }
inline Expr log(const Expr& x, Location where = Location::here()) { return call("log", {x}, where); }
inline Expr log2(const Expr& x, Location where = Location::here()) { return call("log2", {x}, where); }
inline Expr sqrt(const Expr& x, Location where = Location::here()) { return call("sqrt", {x}, where); }
inline Expr rsqrt(const Expr& x, Location where = Location::here()) { return call("rsqrt", {x}, where); }
inline Expr tanh(const Expr& x, Location where = Location::here()) { return call("tanh", {x}, where); }
inline Expr sigmoid(const Expr& x, Location where = Location::here()) { return call("sigmoid", {x}, where); }

// ---- Buffers.

/// What a tile operation takes: a buffer, a region of one, or an element as a tile's corner.
class Operand {
 public:
  Operand(const Operand&) = default;
  Operand& operator=(const Operand&) = delete;

 protected:
  friend detail::Access;
  struct Node;
  Operand(std::shared_ptr<const Node> node, Location where) : node_(std::move(node)), where_(where) {}

  std::shared_ptr<const Node> node_;
  Location where_;
};

/// `A(i, j)`: assign to it to store. Kept under a name, it is the value that it had, and cannot be assigned to.
class Element : public Operand {
 public:
  Element(const Element&) = default;
  void operator=(const Expr& value) &&;
  void operator=(const Element& value) && { std::move(*this) = Expr(value, where_); }
  void operator+=(const Expr& value) && { std::move(*this) = Expr(*this, where_) + value; }
  void operator-=(const Expr& value) && { std::move(*this) = Expr(*this, where_) - value; }
  void operator*=(const Expr& value) && { std::move(*this) = Expr(*this, where_) * value; }
  void operator/=(const Expr& value) && { std::move(*this) = Expr(*this, where_) / value; }

 private:
  friend class Buffer;
  explicit Element(const Operand& point) : Operand(point) {}
};

/// In a subscript, Python's `start:stop`. With no bounds it is the whole axis.
class Slice {
 public:
  explicit Slice(Location where = Location::here()) : where_(where) {}
  Slice(const Expr& start, const Expr& stop, Location where = Location::here()) : bounds_{start, stop}, where_(where) {}

 private:
  friend class Buffer;
  Exprs bounds_;
  Location where_;
};

/// A tensor, a tile, or a region of one.
class Buffer : public Operand {
 public:
  /// Takes an index or a Slice for each axis. Gives an Element, or with any Slice a Buffer.
  template <class... Rest>
  auto operator()(Expr first, const Rest&... rest) const {
    using Result = std::conditional_t<(std::is_same_v<Rest, Slice> || ...), Buffer, Element>;
    return Result(subscript({Exprs{first}, bounds(rest)...}, line_of(first)));
  }
  template <class... Rest>
  Buffer operator()(const Slice& first, const Rest&... rest) const {
    return Buffer(subscript({bounds(first), bounds(rest)...}, first.where_));
  }

  Exprs shape() const;

 private:
  friend detail::Access;
  explicit Buffer(const Operand& operand) : Operand(operand) {}

  static Exprs bounds(const Slice& slice) { return slice.bounds_; }
  static Exprs bounds(const Expr& index) { return {index}; }
  static Location line_of(const Expr& index);
  Operand subscript(const std::vector<Exprs>& axes, Location where) const;
};

/// A mutable scalar for each thread: assign to it to store.
class Variable {
 public:
  Variable(Variable&&) = default;
  void operator=(Expr value);
  void operator=(const Variable& value) { *this = Expr(value); }
  void operator+=(Expr value);
  void operator-=(Expr value);
  void operator*=(Expr value);
  void operator/=(Expr value);

 private:
  friend detail::Access;
  explicit Variable(const Buffer& cell) : cell_(cell) {}

  Buffer cell_;
};

// Each of the next three adds a parameter. A call gives its arguments in this order.

/// A dense row-major tensor.
Buffer Tensor(const std::string& name, const Exprs& shape, DType type, Location where = Location::here());
/// Strides count elements.
Buffer StridedTensor(const std::string& name, const Exprs& shape, const Exprs& strides, DType type,
                     Location where = Location::here());
Expr Scalar(const std::string& name, DType type, Location where = Location::here());
/// A size that each call reads from its tensors, an int32 or an int64.
Expr dynamic(const std::string& name, DType type = int32, Location where = Location::here());

/// One for the block.
Buffer alloc_shared(const std::string& name, const Exprs& shape, DType type, Location where = Location::here());
/// One for the block, spread over its threads' registers.
Buffer alloc_fragment(const std::string& name, const Exprs& shape, DType type, Location where = Location::here());
/// One for each thread.
Buffer alloc_local(const std::string& name, const Exprs& shape, DType type, Location where = Location::here());
/// Scratch that the launches share. Make it outside them.
Buffer alloc_global(const std::string& name, const Exprs& shape, DType type, Location where = Location::here());
Variable alloc_var(const std::string& name, DType type, const Expr& init = 0, Location where = Location::here());
/// A row-major alias with the same number of bits.
Buffer view(const Buffer& buffer, const Exprs& shape, DType type, Location where = Location::here());

// ---- Programs, launches, loops and branches.

/// A program, to be compiled any number of times.
class Program {
 public:
  /// What was traced, as text to read.
  std::string text() const;

 private:
  friend detail::Access;
  struct Node;
  explicit Program(std::shared_ptr<const Node> node) : node_(std::move(node)) {}

  std::shared_ptr<const Node> node_;
};

using Body = std::function<void()>;
using LoopBody = std::function<void(Expr)>;

/// Runs `body` now, on this thread. It declares the parameters, and then makes the launches.
Program prim_func(const std::string& name, const Body& body, Location where = Location::here());

// Internal.
namespace nest {

using NestBody = std::function<void(const Exprs&)>;
void launch(const Exprs& grid, int threads, const NestBody& body, Location where);
void parallel(const Exprs& extents, const NestBody& body, Location where);

template <class Function, size_t... Axis>
NestBody spread(Function& body, std::index_sequence<Axis...>) {
  return [&body](const Exprs& indices) { body(indices[Axis]...); };
}

}  // namespace nest

/// One launch, of one to three axes. `body` takes a block index for each.
template <size_t Rank, class Function>
void Kernel(const Expr (&grid)[Rank], int threads, Function body, Location where = Location::here()) {
  nest::launch({grid, grid + Rank}, threads, nest::spread(body, std::make_index_sequence<Rank>()), where);
}

/// Each iteration runs once, on some thread, in no order. `body` takes an index for each extent.
template <size_t Rank, class Function>
void Parallel(const Expr (&extents)[Rank], Function body, Location where = Location::here()) {
  nest::parallel({extents, extents + Rank}, nest::spread(body, std::make_index_sequence<Rank>()), where);
}

/// The values of a loop: `stop`, `{start, stop}` or `{start, stop, step}`, as Python's `range`.
class Range {
 public:
  template <std::convertible_to<Expr> Stop>
  Range(const Stop& stop, Location where = Location::here()) : Range(0, Expr(stop, where)) {}
  Range(const Expr& start, const Expr& stop, const Expr& step = 1) : bounds_{start, stop, step} {}

 private:
  friend detail::Access;
  Exprs bounds_;
};

/// In order, in every thread.
void serial(const Range& range, const LoopBody& body, Location where = Location::here());
/// `serial`, with a hint to unroll.
void unroll(const Range& range, const LoopBody& body, Location where = Location::here());
/// `serial`, with a hint to keep `num_stages` copies of each loaded tile in flight.
void Pipelined(const Range& range, int num_stages, const LoopBody& body, Location where = Location::here());
/// `condition` is evaluated before each round.
void While(const std::function<Expr()>& condition, const Body& body, Location where = Location::here());
/// Leaves the innermost loop of the kernel.
void loop_break(Location where = Location::here());
void If(const Expr& condition, const Body& then, const Body& otherwise = {}, Location where = Location::here());

// ---- Tile operations, which the whole block performs together.

/// Works between any scopes, and casts.
void copy(const Operand& from, const Operand& to, Location where = Location::here());
/// A copy that swaps the last two axes.
void transpose(const Operand& from, const Operand& to, Location where = Location::here());
void fill(const Operand& to, const Expr& value, Location where = Location::here());
inline void clear(const Operand& to, Location where = Location::here()) { fill(to, 0, where); }

struct GemmOptions {
  bool transpose_A = false;
  bool transpose_B = false;
  Expr clear_accum = false;  ///< If true, the old `c` is not read.
};
/// `c += op(a) @ op(b)`.
void gemm(const Operand& a, const Operand& b, const Operand& c, const GemmOptions& options = {},
          Location where = Location::here());

struct ReduceOptions {
  int dim = -1;
  bool clear = true;  ///< If false, the old value of `to` takes part.
};
void reduce_sum(const Buffer& from, const Buffer& to, ReduceOptions options = {}, Location where = Location::here());
void reduce_max(const Buffer& from, const Buffer& to, ReduceOptions options = {}, Location where = Location::here());
void reduce_min(const Buffer& from, const Buffer& to, ReduceOptions options = {}, Location where = Location::here());
/// Inclusive running sums. `to` may be `from`.
void cumsum(const Buffer& from, const Buffer& to, int dim = 0, Location where = Location::here());

/// On one global or shared element, or on each element of a region.
void atomic_add(const Operand& to, const Expr& value, Location where = Location::here());
void atomic_max(const Operand& to, const Expr& value, Location where = Location::here());
void atomic_min(const Operand& to, const Expr& value, Location where = Location::here());
/// Adds a tile, with `copy`'s extents.
void atomic_add(const Operand& to, const Buffer& from, Location where = Location::here());

// ---- Single threads, and checks.

/// From 0 to the launch's `threads`.
Expr get_thread_binding(Location where = Location::here());
void sync_threads(Location where = Location::here());
void print(const Expr& value, const std::string& message = "", Location where = Location::here());
void device_assert(const Expr& condition, const std::string& message = "", Location where = Location::here());
/// A promise, which the compiler uses to drop guards.
void assume(const Expr& condition, Location where = Location::here());

}  // namespace tegula::v1::language
