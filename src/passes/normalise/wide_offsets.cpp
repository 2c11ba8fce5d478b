#include "passes/normalise/wide_offsets.h"

#include <algorithm>

namespace tegula {
namespace {

/// Whether offsets are made with this operation. A hash's XOR sees its operands wrapped.
bool is_offset_step(const Expr& expr) {
  const bool is_arithmetic = expr->op >= Op::Add && expr->op <= Op::ShiftRight;
  return (is_arithmetic && expr->op != Op::BitXor && expr->op != Op::BitNot) || expr->op == Op::Select;
}

class OffsetWidener {
 public:
  explicit OffsetWidener(const Offsets& offsets) : offsets_(offsets) {}

  Stmt statement(const Stmt& stmt) const {
    const Stmt rebuilt = map_fields(stmt, {.stmt = [&](const Stmt& inner) { return statement(inner); },
                                           .expr = [&](const Expr& expr) { return same_type(expr); },
                                           .buffer = [&](const Buffer& buffer) { return wide_buffer(buffer); },
                                           .definition = [&](const Var& name) { return wide_variable(name); }});
    if (const auto* let = stmt.as<Let>(); let && is_wide_name(let->variable))
      return rebuilt.with(&Let::value, wide(let->value));
    if (const auto* shuffle = stmt.as<Shuffle>(); shuffle && is_wide_name(shuffle->result))
      return rebuilt.with(&Shuffle::value, wide(shuffle->value));
    if (const auto* store = stmt.as<Store>(); store && offsets_.buffers.contains(store->to.buffer))
      return rebuilt.with(&Store::value, wide(store->value));
    if (const auto* fill = stmt.as<Fill>(); fill && offsets_.buffers.contains(fill->to.buffer))
      return rebuilt.with(&Fill::value, wide(fill->value));
    return rebuilt;
  }

 private:
  Buffer wide_buffer(const Buffer& buffer) const {
    const auto found = buffer ? offsets_.buffers.find(buffer) : offsets_.buffers.end();
    return found == offsets_.buffers.end() ? buffer : found->second;
  }

  Var wide_variable(const Var& name) const {
    const auto found = offsets_.variables.find(name.get());
    return found == offsets_.variables.end() ? name : found->second;
  }

  bool is_wide_name(const Expr& expr) const {
    return expr->op == Op::Load ? offsets_.buffers.contains(expr->buffer) : offsets_.variables.contains(expr.get());
  }

  bool holds_offset(const Expr& expr) const {
    if (expr->type != DType::Int32 || !is_offset_step(expr)) return is_wide_name(expr);
    return (offsets_.steps.contains(expr) && can_grow(expr)) ||
           std::ranges::any_of(expr->operands, [&](const Expr& part) { return holds_offset(part); });
  }

  static bool can_grow(const Expr& step) { return can_overflow(step->op) || step->op == Op::ShiftLeft; }

  Exprs operands_of(const Expr& expr, bool widened) const {
    Exprs operands;
    for (const Expr& part : expr->operands)
      operands.push_back(widened && part->type == DType::Int32 ? wide(part) : same_type(part));
    return operands;
  }

  /// An Int32 as an Int64, with no step of an offset wrapped.
  Expr wide(const Expr& expr) const {
    if (is_offset_step(expr)) return with_operands(expr, operands_of(expr, true));
    if (!is_wide_name(expr)) return cast(DType::Int64, same_type(expr));
    if (expr->op == Op::Load) return load({wide_buffer(expr->buffer), operands_of(expr, false)});
    return offsets_.variables.at(expr.get());
  }

  Expr same_type(const Expr& expr) const {
    if (is_wide_name(expr)) return cast(DType::Int32, wide(expr));
    const bool compares = expr->op >= Op::Equal && expr->op <= Op::LessEqual;
    const bool sees_all = compares || expr->op == Op::Cast || (is_offset_step(expr) && !can_grow(expr));
    const bool widens =
        sees_all && std::ranges::any_of(expr->operands, [&](const Expr& part) { return holds_offset(part); });
    return cast(expr->type, with_operands(expr, operands_of(expr, widens)));
  }

  const Offsets& offsets_;
};

}  // namespace

bool mixes(const Expr& step) {
  constexpr int64_t kTile = 16;
  constexpr int64_t kLargestShift = 1 << 16;
  return std::ranges::any_of(step->operands, [&](const Expr& side) {
    const int64_t value = side.constant().value_or(0);
    const bool is_large = value > kLargestShift || value < -kLargestShift;
    return value % kTile != 0 && kTile % value != 0 && (is_large || step->op == Op::Multiply);
  });
}

Offsets::Offsets(const Stmt& body) : on_data_(Dependence::on_data(body)) {
  BufferSet fixed;
  walk(body, [&](const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) sources_[let->variable.get()].push_back(let->value);
    if (const auto* shuffle = stmt.as<Shuffle>()) sources_[shuffle->result.get()].push_back(shuffle->value);
    if (const auto* store = stmt.as<Store>()) sources_[store->to.buffer.get()].push_back(store->value);
    const auto note = [&](const Buffer& buffer, bool converts) {
      if (!converts || buffer->base || buffer->order || buffer->scope == Scope::Global) fixed.insert(root(buffer));
    };
    visit_fields(
        stmt, {.expr = [&](const Expr& expr) { walk_loads(expr, [&](const Expr& node) { note(node->buffer, true); }); },
               .buffer = [&](const Buffer& buffer) { note(buffer, stmt.is<Allocate, Store, Fill, Copy>()); }});
  });
  for (const Buffer& buffer : fixed) sources_.erase(buffer.get());
}

const Exprs& Offsets::sources_of(const Expr& expr) const {
  static const Exprs kNone;
  const auto found = sources_.find(expr->op == Op::Load ? static_cast<const void*>(expr->buffer.get()) : expr.get());
  return found == sources_.end() || expr->type != DType::Int32 ? kNone : found->second;
}

void Offsets::need_all(const Expr& expr) {
  if (expr->type == DType::Int32 && is_offset_step(expr)) steps.insert(expr);
  const bool widens = expr->op == Op::Cast && bits_of(expr->type) == 64;
  if (is_integer(expr->type) &&
      (widens || (is_offset_step(expr) && (expr->type == DType::Int32 || bits_of(expr->type) == 64)))) {
    for (const Expr& operand : expr->operands) need_all(operand);
  }
  const Exprs& sources = sources_of(expr);
  const auto is_computed = [&](const Expr& value) { return is_offset_step(value) || !sources_of(value).empty(); };
  if (std::ranges::none_of(sources, is_computed) || !add_name(expr)) return;
  for (const Expr& source : sources) need_all(source);
}

void Offsets::need_low(const Expr& expr) {
  if (expr->type != DType::Int32 || !followed_.insert(expr.get()).second) return;
  if (std::set<const void*> seen; is_offset_step(expr) && !can_overflow(expr->op) && scales_data(expr, seen))
    return need_all(expr);
  for (const Expr& part : is_offset_step(expr) ? expr->operands : sources_of(expr)) need_low(part);
}

Stmt Offsets::widened(const Stmt& stmt) const { return OffsetWidener(*this).statement(stmt); }

bool Offsets::scales_data(const Expr& expr, std::set<const void*>& seen) const {
  if (expr->type != DType::Int32 || !seen.insert(expr.get()).second) return false;
  if ((expr->op == Op::Multiply || expr->op == Op::ShiftLeft) && is_data(expr)) return true;
  return std::ranges::any_of(is_offset_step(expr) ? expr->operands : sources_of(expr),
                             [&](const Expr& part) { return scales_data(part, seen); });
}

bool Offsets::add_name(const Expr& expr) {
  if (expr->op != Op::Load) return variables.try_emplace(expr.get(), expr->name, DType::Int64).second;
  if (buffers.contains(expr->buffer)) return false;
  buffers[expr->buffer] = changed(expr->buffer, [](BufferNode& node) { node.type = DType::Int64; });
  return true;
}

}  // namespace tegula
