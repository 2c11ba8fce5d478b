#include "ir/expr.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>

#include "ir/buffer.h"
#include "support/error.h"
#include "support/integers.h"

namespace tegula {
namespace {

size_t mixed(size_t seed, size_t value) { return (seed ^ value) * 0x9e3779b97f4a7c15U + (seed >> 29U); }

bool is_comparison(Op op) { return op >= Op::Equal && op <= Op::LessEqual; }

bool is_whole(DType type) { return is_integer(type) || type == DType::Bool; }

/// Gives two operands one type.
void unify(Expr& left, Expr& right) {
  if (left->type == right->type) return;
  const auto fits = [](const Expr& value, DType type) {
    if (!value.constant() || type == DType::Bool) return false;
    return is_float(type) || (wrap(value->integer, type) == value->integer && bits_of(type) >= 32);
  };
  if (fits(right, left->type)) {
    right = cast(left->type, right);
  } else if (fits(left, right->type)) {
    left = cast(right->type, left);
  } else if (is_whole(left->type) && is_whole(right->type)) {
    const auto rank = [](DType type) { return std::pair(type == DType::Bool ? 0 : bits_of(type), is_unsigned(type)); };
    const DType wider = rank(left->type) > rank(right->type) ? left->type : right->type;
    left = cast(wider, left);
    right = cast(wider, right);
  } else {
    internal_error(text("operands of types {} and {}", name_of(left->type), name_of(right->type)));
  }
}

/// The result of an operation on integers where one constant operand decides it or does nothing; else null.
Expr shortcut(Op op, const Expr& left, const Expr& right) {
  switch (op) {
    case Op::Add:
    case Op::BitOr:
    case Op::BitXor:
    case Op::Or:
      if (op == Op::Or && (left.is(1) || right.is(1))) return boolean(true);
      return left.is(0) ? right : right.is(0) ? left : Expr();
    case Op::Multiply:
    case Op::And:
      if (left.is(0) || right.is(1)) return left;
      return right.is(0) || left.is(1) ? right : Expr();
    case Op::Subtract:
    case Op::ShiftLeft:
    case Op::ShiftRight: return right.is(0) ? left : Expr();
    case Op::FloorDivide:
    case Op::TruncDivide: return right.is(1) ? left : Expr();
    case Op::FloorModulo:
    case Op::TruncModulo: return right.is(1) ? integer(0, left->type) : Expr();
    default: return {};
  }
}

std::optional<int64_t> fold_division(Op op, bool is_signed_type, int64_t left, int64_t right) {
  if (right == 0 || (is_signed_type && left == INT64_MIN && right == -1)) return std::nullopt;
  const bool quotient = op == Op::FloorDivide || op == Op::TruncDivide;
  if (!is_signed_type) {
    const auto a = static_cast<uint64_t>(left);
    const auto b = static_cast<uint64_t>(right);
    return static_cast<int64_t>(quotient ? a / b : a % b);
  }
  if (op == Op::TruncDivide) return left / right;
  if (op == Op::TruncModulo) return left % right;
  return quotient ? floor_divide(left, right) : floor_modulo(left, right);
}

template <class Value>
int order(const Value& a, const Value& b) {
  return a < b ? -1 : b < a ? 1 : 0;
}

}  // namespace

std::string_view name_of(Op op) {
  static constexpr std::array kNames{
      "integer", "real", "variable", "load",     "table", "cast", "reinterpret", "+",  "-",   "*",      "/",
      "//",      "%",    "truncdiv", "truncmod", "min",   "max",  "-",           "&",  "|",   "^",      "~",
      "<<",      ">>",   "==",       "!=",       "<",     "<=",   "and",         "or", "not", "select", "call"};
  static_assert(kNames.size() == static_cast<size_t>(Op::Call) + 1);
  return kNames[static_cast<size_t>(op)];
}

std::string_view name_of(Function function) {
  static constexpr std::array kNames{"abs",
                                     "exp",
                                     "exp2",
                                     "exp10",
                                     "log",
                                     "log2",
                                     "log10",
                                     "log1p",
                                     "sqrt",
                                     "rsqrt",
                                     "sin",
                                     "cos",
                                     "tan",
                                     "tanh",
                                     "erf",
                                     "floor",
                                     "ceil",
                                     "trunc",
                                     "round",
                                     "pow",
                                     "fmod",
                                     "copysign",
                                     "isnan",
                                     "isinf",
                                     "isfinite",
                                     "asin",
                                     "acos",
                                     "atan",
                                     "atan2",
                                     "sinh",
                                     "cosh",
                                     "asinh",
                                     "acosh",
                                     "atanh",
                                     "hypot",
                                     "ldexp",
                                     "popcount",
                                     "clz",
                                     "exact_add",
                                     "exact_subtract",
                                     "exact_multiply",
                                     "exact_divide",
                                     "exact_fma",
                                     "exact_sqrt",
                                     "fast_exp2",
                                     "fast_log2",
                                     "fast_reciprocal",
                                     "fast_sqrt",
                                     "fast_rsqrt",
                                     "fast_sin",
                                     "fast_cos",
                                     "elect",
                                     "pair_add",
                                     "pair_subtract",
                                     "pair_multiply",
                                     "pair_fma",
                                     "pair_min",
                                     "pair_max",
                                     "pair_from_float8",
                                     "pair_to_float8"};
  static_assert(kNames.size() == static_cast<size_t>(Function::PairToFloat8) + 1);
  return kNames[static_cast<size_t>(function)];
}

Expr::Expr(int value) : Expr(integer(value)) {}

Expr::Expr(int64_t value) : Expr(integer(value, wrap(value, DType::Int32) == value ? DType::Int32 : DType::Int64)) {}

Expr::Expr(ExprNode node) {
  constexpr int64_t kLargestSize = int64_t{1} << 40;
  node.hash = mixed(mixed(static_cast<size_t>(node.op), static_cast<size_t>(node.type)), node.integer);
  node.size = 1;
  node.reads_memory = node.op == Op::Load;
  for (const Expr& operand : node.operands) {
    node.hash = mixed(node.hash, operand->hash);
    node.size = std::min(node.size + operand->size, kLargestSize);
    node.reads_memory = node.reads_memory || operand->reads_memory;
  }
  node_ = std::make_shared<const ExprNode>(std::move(node));
}

std::optional<int64_t> Expr::constant() const {
  if (node_ && node_->op == Op::Integer) return node_->integer;
  return std::nullopt;
}

Var::Var(std::string name, DType type)
    : Expr([&] {
        static std::atomic<int64_t> count;
        return ExprNode{.op = Op::Variable, .type = type, .integer = ++count, .name = std::move(name)};
      }()) {}

Expr integer(int64_t value, DType type) {
  return Expr(ExprNode{.op = Op::Integer, .type = type, .integer = wrap(value, type)});
}

Expr real(double value, DType type) { return Expr(ExprNode{.op = Op::Real, .type = type, .real = value}); }

Expr boolean(bool value) { return integer(value ? 1 : 0, DType::Bool); }

Expr number(double value, DType type) {
  return is_float(type) ? real(value, type) : integer(static_cast<int64_t>(value), type);
}

Expr load(const Element& element) {
  return Expr(ExprNode{.op = Op::Load,
                       .type = element.buffer->type,
                       .operands = element.indices,
                       .integer = element.placed ? 1 : 0,
                       .buffer = element.buffer});
}

Element element_of(const Expr& load) { return {load->buffer, load->operands, load->integer != 0}; }

Expr lookup(std::vector<int32_t> table, const Expr& index) {
  const Expr read(ExprNode{.op = Op::Table,
                           .type = DType::Int32,
                           .operands = {index},
                           .table = std::make_shared<const std::vector<int32_t>>(std::move(table))});
  return with_operands(read, {index});
}

Expr cast(DType type, const Expr& value) {
  if (value->type == type) return value;
  if (const auto known = value.constant()) {
    constexpr int64_t kExactInFloat = 1 << 24;
    if (is_whole(type)) return integer(*known, type);
    if (*known > -kExactInFloat && *known < kExactInFloat && (*known >= 0 || value->type != DType::UInt64)) {
      return real(static_cast<double>(*known), type);
    }
  }
  return Expr(ExprNode{.op = Op::Cast, .type = type, .operands = {value}});
}

Expr reinterpret(DType type, const Expr& value) {
  if (value->type == type) return value;
  return Expr(ExprNode{.op = Op::Reinterpret, .type = type, .operands = {value}});
}

Expr unary(Op op, const Expr& value) {
  if (const auto known = value.constant()) {
    if (op == Op::Not || (op == Op::BitNot && value->type == DType::Bool)) return boolean(*known == 0);
    const auto bits = static_cast<uint64_t>(*known);
    return integer(static_cast<int64_t>(op == Op::Negate ? 0 - bits : ~bits), value->type);
  }
  if (op == Op::Negate && value->op == Op::Real) return real(-value->real, value->type);
  if (op == Op::Not && value->op == Op::Not) return value->operands[0];
  return Expr(ExprNode{.op = op, .type = value->type, .operands = {value}});
}

std::optional<int64_t> fold(Op op, DType type, int64_t left, int64_t right) {
  const auto a = static_cast<uint64_t>(left);
  const auto b = static_cast<uint64_t>(right);
  const bool less = type == DType::UInt64 ? a < b : left < right;
  const auto wrapped = [&](uint64_t bits) { return wrap(static_cast<int64_t>(bits), type); };
  switch (op) {
    case Op::Add: return wrapped(a + b);
    case Op::Subtract: return wrapped(a - b);
    case Op::Multiply: return wrapped(a * b);
    case Op::FloorDivide:
    case Op::FloorModulo:
    case Op::TruncDivide:
    case Op::TruncModulo: {
      const auto result = fold_division(op, is_signed(type), left, right);
      return result ? std::optional(wrap(*result, type)) : std::nullopt;
    }
    case Op::Min: return less ? left : right;
    case Op::Max: return less ? right : left;
    case Op::And:
    case Op::BitAnd: return wrapped(a & b);
    case Op::Or:
    case Op::BitOr: return wrapped(a | b);
    case Op::BitXor: return wrapped(a ^ b);
    case Op::ShiftLeft:
    case Op::ShiftRight:
      if (right < 0 || right >= bits_of(type)) return std::nullopt;
      if (op == Op::ShiftLeft) return wrapped(a << b);
      return is_signed(type) ? left >> right : wrapped(a >> b);
    case Op::Equal: return left == right;
    case Op::NotEqual: return left != right;
    case Op::Less: return less;
    case Op::LessEqual: return less || left == right;
    default: return std::nullopt;
  }
}

Expr binary(Op op, Expr left, Expr right) {
  unify(left, right);
  const DType type = is_comparison(op) ? DType::Bool : left->type;
  if (left->op == Op::Integer && right->op == Op::Integer) {
    if (const auto value = fold(op, left->type, left->integer, right->integer)) return integer(*value, type);
  }
  if (is_whole(left->type)) {
    if (Expr result = shortcut(op, left, right)) return result;
  }
  return Expr(ExprNode{.op = op, .type = type, .operands = {std::move(left), std::move(right)}});
}

Expr select(const Expr& condition, Expr then, Expr otherwise) {
  unify(then, otherwise);
  if (condition.constant()) return condition.is(0) ? otherwise : then;
  return Expr(ExprNode{.op = Op::Select, .type = then->type, .operands = {condition, then, otherwise}});
}

Expr call(Function function, Exprs operands) {
  const bool tests = function == Function::IsNan || function == Function::IsInf || function == Function::IsFinite ||
                     function == Function::Elect;
  const DType type = tests ? DType::Bool : operands.front()->type;
  return Expr(ExprNode{.op = Op::Call, .type = type, .operands = std::move(operands), .function = function});
}

Expr with_operands(const Expr& expr, Exprs operands) {
  switch (expr->op) {
    case Op::Integer:
    case Op::Real:
    case Op::Variable: return expr;
    case Op::Table:
      if (const auto at = operands[0].constant(); at && *at >= 0 && *at < std::ssize(*expr->table)) {
        return (*expr->table)[*at];
      }
      [[fallthrough]];
    case Op::Load:
    case Op::Call: {
      ExprNode node = *expr.get();
      node.operands = std::move(operands);
      return Expr(std::move(node));
    }
    case Op::Cast: return cast(expr->type, operands[0]);
    case Op::Reinterpret: return reinterpret(expr->type, operands[0]);
    case Op::Negate:
    case Op::BitNot:
    case Op::Not: return unary(expr->op, operands[0]);
    case Op::Select: return select(operands[0], operands[1], operands[2]);
    default: return binary(expr->op, operands[0], operands[1]);
  }
}

int compare(const Expr& a, const Expr& b) {
  if (a.get() == b.get()) return 0;
  if (!a || !b) return a ? 1 : -1;
  const auto key = [](const Expr& expr) {
    return std::tuple(expr->size, expr->op, expr->type, expr->integer, std::bit_cast<int64_t>(expr->real),
                      expr->function, expr->buffer ? expr->buffer->id : 0, expr->operands.size());
  };
  if (const int found = order(key(a), key(b))) return found;
  if (a->table != b->table && *a->table != *b->table) return order(*a->table, *b->table);
  for (size_t index = 0; index < a->operands.size(); ++index) {
    if (const int found = compare(a->operands[index], b->operands[index])) return found;
  }
  return 0;
}

bool same(const Exprs& a, const Exprs& b) {
  return std::ranges::equal(a, b, [](const Expr& left, const Expr& right) { return same(left, right); });
}

void walk(const Expr& expr, const std::function<void(const Expr&)>& visit) {
  visit(expr);
  for (const Expr& operand : expr->operands) walk(operand, visit);
}

void walk_loads(const Expr& expr, const std::function<void(const Expr&)>& visit) {
  if (!expr->reads_memory) return;
  if (expr->op == Op::Load) visit(expr);
  for (const Expr& operand : expr->operands) walk_loads(operand, visit);
}

namespace {

/// `expr` with each operand changed. It allocates nothing where they all stay the same.
template <class Change>
Expr map_operands(const Expr& expr, const Change& change) {
  Exprs operands;
  for (size_t index = 0; index < expr->operands.size(); ++index) {
    Expr operand = change(expr->operands[index]);
    if (operand.get() == expr->operands[index].get()) continue;
    if (operands.empty()) operands = expr->operands;
    operands[index] = std::move(operand);
  }
  return operands.empty() ? expr : with_operands(expr, std::move(operands));
}

}  // namespace

Expr rewrite(const Expr& expr, const std::function<Expr(const Expr&)>& change) {
  return change(map_operands(expr, [&](const Expr& operand) { return rewrite(operand, change); }));
}

Expr rewrite_loads(const Expr& expr, const std::function<Expr(const Expr&)>& change) {
  if (!expr->reads_memory) return expr;
  Expr rebuilt = map_operands(expr, [&](const Expr& operand) { return rewrite_loads(operand, change); });
  return expr->op == Op::Load ? change(rebuilt) : rebuilt;
}

bool uses(const Expr& expr, const Expr& variable) {
  if (expr.get() == variable.get()) return true;
  return std::ranges::any_of(expr->operands, [&](const Expr& operand) { return uses(operand, variable); });
}

Expr substitute(const Expr& expr, const Substitution& substitution) {
  return rewrite(expr, [&](const Expr& node) {
    if (node->op != Op::Variable) return node;
    for (const auto& [variable, value] : substitution) {
      if (variable.get() == node.get()) return cast(node->type, value);
    }
    return node;
  });
}

Exprs substitute(Exprs exprs, const Substitution& substitution) {
  for (Expr& expr : exprs) expr = substitute(expr, substitution);
  return exprs;
}

}  // namespace tegula
