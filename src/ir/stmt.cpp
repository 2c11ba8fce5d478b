#include "ir/stmt.h"

#include <limits>

namespace tegula {
namespace {

/// The value that no other of the type is above, or below.
Expr extreme(DType type, bool highest) {
  if (type == DType::Float8E8M0 && !highest) return real(0x1p-127, type);  // It has no sign.
  if (is_float(type)) return real((highest ? 1 : -1) * std::numeric_limits<double>::infinity(), type);
  if (!is_signed(type)) return integer(highest ? -1 : 0, type);
  const int64_t most = INT64_MAX >> (64 - bits_of(type));
  return integer(highest ? most : -most - 1, type);
}

}  // namespace

Expr combine(Combiner combiner, const Expr& a, const Expr& b) {
  switch (combiner) {
    case Combiner::Add: return a->type == DType::Bool ? either(a, b) : a + b;
    case Combiner::Max: return maximum(a, b);
    case Combiner::Min: return minimum(a, b);
    case Combiner::MaxNan:
    case Combiner::MinNan: {
      Expr skipping = combiner == Combiner::MaxNan ? maximum(a, b) : minimum(a, b);
      if (!is_float(a->type)) return skipping;
      return select(either(call(Function::IsNan, {a}), call(Function::IsNan, {b})), a + b, skipping);
    }
    case Combiner::BitAnd: return binary(Op::BitAnd, a, b);
    case Combiner::BitOr: return binary(Op::BitOr, a, b);
    case Combiner::BitXor: return a ^ b;
  }
  internal_error("unknown combiner");
}

Expr identity(Combiner combiner, DType type) {
  switch (combiner) {
    case Combiner::Max:
    case Combiner::MaxNan: return extreme(type, false);
    case Combiner::Min:
    case Combiner::MinNan: return extreme(type, true);
    case Combiner::BitAnd: return integer(-1, type);
    default: return number(0, type);
  }
}

Expr updated(Atomic::Kind kind, const Expr& old, const Expr& operand) {
  switch (kind) {
    case Atomic::Kind::Add: return combine(Combiner::Add, old, operand);
    case Atomic::Kind::Max: return maximum(old, operand);
    case Atomic::Kind::Min: return minimum(old, operand);
    case Atomic::Kind::BitAnd: return binary(Op::BitAnd, old, operand);
    case Atomic::Kind::BitOr: return binary(Op::BitOr, old, operand);
    case Atomic::Kind::Load: return old;
    default: return operand;
  }
}

Stmt block(const Stmts& statements) {
  Stmts body;
  for (const Stmt& stmt : statements) {
    if (const auto* inner = stmt.as<Block>()) {
      body.insert(body.end(), inner->body.begin(), inner->body.end());
    } else if (stmt) {
      body.push_back(stmt);
    }
  }
  if (body.empty()) return {};
  if (body.size() == 1) return body.front();
  const SourceLocation where = body.front().where();
  return {Block{std::move(body)}, where};
}

Stmts statements_of(const Stmt& stmt) {
  if (const auto* sequence = stmt.as<Block>()) return sequence->body;
  return stmt ? Stmts{stmt} : Stmts{};
}

Stmt when(const Expr& condition, const Stmt& then, const Stmt& otherwise) {
  if (condition.constant()) return condition.is(0) ? otherwise : then;
  if (!then && !otherwise) return {};
  if (!then) return {If{negation(condition), otherwise, {}}, otherwise.where()};
  return {If{condition, then, otherwise}, then.where()};
}

bool Foreign::reaches_out() const {
  bool has_own_effect = result.has_value();
  for (const Argument& argument : arguments) {
    if (argument.start && argument.start->buffer->scope != Scope::Local) return true;
    has_own_effect = has_own_effect || argument.writes;
  }
  return !has_own_effect;
}

}  // namespace tegula
