#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/dtype.h"

namespace tegula {

struct BufferNode;
struct ExprNode;

/// A buffer is its node: two are the same buffer exactly when the pointers are equal.
using Buffer = std::shared_ptr<const BufferNode>;

/// Operands have the type of the result, except for casts, comparisons, Select's condition and indices.
enum class Op : uint8_t {
  Integer,   ///< A constant of an integer type or Bool, in `integer`.
  Real,      ///< A constant of a float type: `real`, rounded to that type.
  Variable,  ///< Immutable; `integer` is its unique number.
  Load,      ///< An element of `buffer`; see `element_of`.
  Table,     ///< `(*table)[operand]`, an Int32. The index is in range.
  Cast,      ///< To a float: nearest even, saturating to float8. Float to integer: toward zero. Integers wrap.
  Reinterpret,
  Add,
  Subtract,
  Multiply,
  Divide,  ///< Floats only.
  FloorDivide,
  FloorModulo,
  TruncDivide,
  TruncModulo,
  Min,  ///< Of a number and NaN, the number.
  Max,
  Negate,
  BitAnd,
  BitOr,
  BitXor,
  BitNot,
  ShiftLeft,
  ShiftRight,  ///< Arithmetic on signed types.
  Equal,
  NotEqual,
  Less,
  LessEqual,
  And,  ///< Lazy, like Or and Select: an operand that does not decide the result is not evaluated.
  Or,
  Not,
  Select,
  Call,  ///< `function` of the operands.
};

/// Mathematical functions, in their operands' type. The Is* ones give Bool.
enum class Function : uint8_t {
  // clang-format off
  Abs, Exp, Exp2, Exp10, Log, Log2, Log10, Log1p, Sqrt, Rsqrt, Sin, Cos, Tan, Tanh, Erf,
  Floor, Ceil, Trunc, Round, Pow, Fmod, CopySign, IsNan, IsInf, IsFinite,
  Asin, Acos, Atan, Atan2, Sinh, Cosh, Asinh, Acosh, Atanh, Hypot,
  Ldexp,  ///< The second operand is an Int32.
  PopCount, CountLeadingZeros,
  /// Exactly rounded and never fused. The last operand is an Int32 constant: 0 to nearest, 1 to zero, 2 up, 3 down.
  ExactAdd, ExactSubtract, ExactMultiply, ExactDivide, ExactFma, ExactSqrt,
  /// Float32 only. The hardware's approximations, which may flush subnormals; infinities keep their meaning.
  FastExp2, FastLog2, FastReciprocal, FastSqrt, FastRsqrt, FastSin, FastCos,
  /// Thread level, no operands. A Bool: true in one lane of a converged warp, the same lane every time.
  Elect,
  /// On UInt32s that each hold two 16-bit floats, low half first. The last operand is a zero of the floats' type.
  PairAdd, PairSubtract, PairMultiply, PairFma, PairMin, PairMax,
  /// With a zero of a float8 type last. The first makes such a pair of float16 from two float8 in a UInt32's low half.
  /// The second makes those from the bits of two Float32.
  PairFromFloat8, PairToFloat8,
  // clang-format on
};

std::string_view name_of(Op op);
std::string_view name_of(Function function);

/// A pure, immutable expression, or null.
class Expr {
 public:
  Expr() = default;
  Expr(int value);      // NOLINT(google-explicit-constructor): an Int32 constant
  Expr(int64_t value);  // NOLINT(google-explicit-constructor): Int32 if it fits, else Int64
  Expr(bool) = delete;
  Expr(double) = delete;
  explicit Expr(ExprNode node);

  explicit operator bool() const { return node_ != nullptr; }
  const ExprNode* operator->() const { return node_.get(); }
  const ExprNode* get() const { return node_.get(); }
  /// The value of an integer or Bool constant.
  std::optional<int64_t> constant() const;
  bool is(int64_t value) const { return constant() == value; }

 private:
  std::shared_ptr<const ExprNode> node_;
};

using Exprs = std::vector<Expr>;

struct ExprNode {
  Op op;
  DType type;
  Exprs operands;
  int64_t integer = 0;
  double real = 0;
  Function function = Function::Abs;
  Buffer buffer;
  std::string name;  ///< A variable's name as the user wrote it: neither unique nor safe to print as code.
  std::shared_ptr<const std::vector<int32_t>> table;

  // Derived by Expr's constructor.
  size_t hash = 0;
  int64_t size = 1;  ///< Nodes in the tree, saturating.
  bool reads_memory = false;
};

/// A variable. As a field of a statement it is a definition, which rewrites of expressions leave alone.
class Var : public Expr {
 public:
  Var() = default;
  /// Makes a new variable, distinct from all others.
  explicit Var(std::string name, DType type = DType::Int32);
};

/// One element of a buffer.
struct Element {
  Buffer buffer;
  /// One for each axis. Outside a global tensor a read gives its `outside` value and a write is dropped.
  Exprs indices;
  /// Once placed, there is one index: the offset from the start of the storage, in elements of `buffer`'s type. Nothing
  /// is guarded or permuted any more. Emitters see only placed elements.
  bool placed = false;
};

// Construction. These fold integer constants and identities such as `x + 0`. Of two integer operands, a constant takes
// the other's type if it fits, else the narrower is widened; all other operands must agree. The language's own
// promotion rules are the builder's.
Expr integer(int64_t value, DType type = DType::Int32);
Expr real(double value, DType type = DType::Float32);
Expr boolean(bool value);
/// `value` as a constant of any type.
Expr number(double value, DType type);
Expr load(const Element& element);
Element element_of(const Expr& load);
Expr lookup(std::vector<int32_t> table, const Expr& index);
Expr cast(DType type, const Expr& value);
Expr reinterpret(DType type, const Expr& value);
Expr unary(Op op, const Expr& value);
Expr binary(Op op, Expr left, Expr right);
Expr select(const Expr& condition, Expr then, Expr otherwise);
Expr call(Function function, Exprs operands);
/// The same operation on other operands, folded again.
Expr with_operands(const Expr& expr, Exprs operands);

inline Expr operator+(const Expr& a, const Expr& b) { return binary(Op::Add, a, b); }
inline Expr operator-(const Expr& a, const Expr& b) { return binary(Op::Subtract, a, b); }
inline Expr operator*(const Expr& a, const Expr& b) { return binary(Op::Multiply, a, b); }
/// Rounds down on integers, as `%` does.
inline Expr operator/(const Expr& a, const Expr& b) {
  return binary(is_float(a->type) ? Op::Divide : Op::FloorDivide, a, b);
}
inline Expr operator%(const Expr& a, const Expr& b) { return binary(Op::FloorModulo, a, b); }
inline Expr operator^(const Expr& a, const Expr& b) { return binary(Op::BitXor, a, b); }
inline Expr operator<(const Expr& a, const Expr& b) { return binary(Op::Less, a, b); }
inline Expr operator<=(const Expr& a, const Expr& b) { return binary(Op::LessEqual, a, b); }
inline Expr operator>(const Expr& a, const Expr& b) { return b < a; }
inline Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }
inline Expr equal(const Expr& a, const Expr& b) { return binary(Op::Equal, a, b); }
inline Expr both(const Expr& a, const Expr& b) { return binary(Op::And, a, b); }
inline Expr either(const Expr& a, const Expr& b) { return binary(Op::Or, a, b); }
inline Expr negation(const Expr& a) { return unary(Op::Not, a); }
inline Expr minimum(const Expr& a, const Expr& b) { return binary(Op::Min, a, b); }
inline Expr maximum(const Expr& a, const Expr& b) { return binary(Op::Max, a, b); }

inline bool is_lazy(Op op) { return op == Op::Select || op == Op::And || op == Op::Or; }
/// What holds whenever the operand at `index` is evaluated, given the first operand; null if it always is.
inline Expr guard_of_operand(Op op, const Expr& first, size_t index) {
  if (index == 0 || !is_lazy(op)) return {};
  return op != Op::Or && index == 1 ? first : negation(first);
}

/// Whether the result can be too large for the operands' type.
inline bool can_overflow(Op op) {
  return op == Op::Add || op == Op::Subtract || op == Op::Multiply || op == Op::Negate;
}

/// The result of a binary operation on integers of `type`; empty where it is undefined, as for division by zero.
std::optional<int64_t> fold(Op op, DType type, int64_t left, int64_t right);

/// A total order on structure, which depends only on the order in which variables and buffers were made.
int compare(const Expr& a, const Expr& b);
inline bool same(const Expr& a, const Expr& b) { return compare(a, b) == 0; }
bool same(const Exprs& a, const Exprs& b);
struct ExprOrder {
  bool operator()(const Expr& a, const Expr& b) const { return compare(a, b) < 0; }
};

/// Calls `visit` on `expr` and everything in it, parents first.
void walk(const Expr& expr, const std::function<void(const Expr&)>& visit);
/// Rebuilds `expr` from the leaves up. `change` returns its argument to keep it.
Expr rewrite(const Expr& expr, const std::function<Expr(const Expr&)>& change);
/// As `walk` and `rewrite`, for the loads alone. They do not enter the parts that have none.
void walk_loads(const Expr& expr, const std::function<void(const Expr&)>& visit);
Expr rewrite_loads(const Expr& expr, const std::function<Expr(const Expr&)>& change);
bool uses(const Expr& expr, const Expr& variable);

/// Pairs of a variable and what replaces it.
using Substitution = std::vector<std::pair<Expr, Expr>>;
Expr substitute(const Expr& expr, const Substitution& substitution);
Exprs substitute(Exprs exprs, const Substitution& substitution);

}  // namespace tegula
