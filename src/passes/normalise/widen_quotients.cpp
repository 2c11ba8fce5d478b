// Does in 64 bits a product that an index divides, unless the call has shown that it fits 32.
//
//   A[block * n / 132]   =>   A[int32(int64(block) * n / 132)]
//
// Such an index lies inside a small tensor even though its product overflows. The usual variant assumes a bound on each
// dividend and stays as it is. The remainder or the bits of a hash are meant to wrap, so this leaves them alone.
#include "passes/normalise/widen_quotients.h"

#include <algorithm>
#include <unordered_map>

#include "analysis/effects.h"
#include "analysis/spans.h"
#include "passes/normalise/normalise.h"
#include "passes/normalise/wide_offsets.h"

namespace tegula {
namespace {

bool is_quotient(Op op) { return op == Op::FloorDivide || op == Op::TruncDivide; }
/// Whether a hash may end in this operation.
bool keeps_part(Op op) {
  return op == Op::FloorModulo || op == Op::TruncModulo || op == Op::ShiftRight || op == Op::BitAnd;
}

/// How large an integer may be, and how it came to be so.
struct Reach {
  Expr most;                ///< Of its magnitude; null if unknown.
  Expr exact;               ///< The value itself, if a call can compute it.
  bool is_given = false;    ///< It depends on a scalar parameter.
  bool is_product = false;  ///< It is a sum that holds one.
  bool is_scaled = false;   ///< And that one does more than step over tiles of a constant size.
  bool may_hash = false;    ///< It is made as a hash is.
  bool is_hashed = false;   ///< It is made from a part of such a value.
};

class Reaches {
 public:
  Reaches(const Program& program, const Launch& launch) {
    for (const Var& symbol : program.symbols) known_[symbol.get()] = {wide(symbol), wide(symbol)};
    for (const Parameter& parameter : program.parameters) {
      if (!parameter.scalar || !is_integer(parameter.scalar->type)) continue;
      const Expr value = wide(parameter.scalar);
      known_[parameter.scalar.get()] = {maximum(value, 0 - value), value, true};
    }
    count(launch.thread, launch.threads);
    for (size_t axis = 0; axis < launch.blocks.size(); ++axis) count(launch.blocks[axis], launch.grid[axis]);
    walk(launch.body, [&](const Stmt& stmt) {
      if (const auto* let = stmt.as<Let>()) known_[let->variable.get()] = of(let->value);
      if (const auto* loop = stmt.as<For>()) count(loop->variable, loop->extent);
      const auto* loop = stmt.as<Parallel>();
      for (size_t axis = 0; loop && axis < loop->axes.size(); ++axis) count(loop->axes[axis], loop->extents[axis]);
    });
  }

  Reach of(const Expr& expr) {
    if (const auto found = known_.find(expr.get()); found != known_.end()) return found->second;
    if (!is_integer(expr->type) || expr->op == Op::Load || expr->op == Op::Variable) return {};
    if (expr->op == Op::Integer) {
      const Expr value = integer(std::clamp(expr->integer, -kBeyond, kBeyond), DType::Int64);
      return {maximum(value, 0 - value), value};
    }
    if (expr->op == Op::Cast) return is_signed(expr->type) ? of(expr->operands[0]) : Reach();
    return expr->operands.size() < 2 ? Reach() : known_[expr.get()] = combined(expr);
  }

 private:
  static constexpr int64_t kBeyond = int64_t{1} << 31;

  static Expr wide(const Expr& value) { return cast(DType::Int64, value); }

  void count(const Var& variable, const Expr& extent) { known_[variable.get()] = {of(extent).most}; }

  Reach combined(const Expr& step) {
    const Expr& left = step->operands.end()[-2];
    const Expr& right = step->operands.back();
    const Reach a = of(left);
    const Reach b = of(right);
    Reach result{.most = bound(step, a, b), .is_given = a.is_given || b.is_given};
    if (a.exact && b.exact && step->op >= Op::Add && step->op <= Op::Max)
      result.exact = binary(step->op, a.exact, b.exact);
    for (Expr* formula : {&result.most, &result.exact}) {
      if (*formula && (*formula)->size > kLargestChecked) *formula = {};
    }
    const bool multiplies = step->op == Op::Multiply;
    if (can_overflow(step->op) || step->op == Op::Select || step->op == Op::Min || step->op == Op::Max) {
      result.is_product = multiplies || a.is_product || b.is_product;
      result.is_scaled =
          multiplies ? mixes(step) || (!left.constant() && !right.constant()) : a.is_scaled || b.is_scaled;
    }
    const bool starts_hash =
        !result.most || result.most.constant() > INT32_MAX || scrambles(step) || (result.is_given && mixes(step));
    result.may_hash = a.may_hash || b.may_hash || (can_overflow(step->op) && starts_hash);
    result.is_hashed = a.is_hashed || b.is_hashed || (keeps_part(step->op) && a.may_hash);
    return result;
  }

  /// Indices are seldom far below zero, so the lesser of two is taken to be the smaller.
  static Expr bound(const Expr& step, const Reach& a, const Reach& b) {
    const int64_t shift = std::clamp<int64_t>(step->operands.back().constant().value_or(0), 0, 31);
    if (step->op == Op::Min || step->op == Op::BitAnd || step->op == Op::FloorModulo || step->op == Op::TruncModulo)
      return a.most && b.most ? minimum(a.most, b.most) : b.most ? b.most : a.most;
    if (a.most && is_quotient(step->op)) return b.exact ? a.most / maximum(b.exact, 1) + 1 : a.most;
    if (a.most && step->op == Op::ShiftRight) return a.most / (int64_t{1} << shift) + 1;
    if (!a.most || !b.most) return {};
    if (step->op == Op::Multiply) {
      // A call's formulas saturate, but constants wrap as they are folded.
      const auto capped = [](const Expr& most) { return most.constant() ? minimum(most, kBeyond) : most; };
      return capped(a.most) * capped(b.most);
    }
    if (step->op == Op::Max || step->op == Op::Select) return maximum(a.most, b.most);
    return step->op == Op::ShiftLeft || step->op == Op::Call ? Expr() : a.most + b.most;
  }

  std::unordered_map<const ExprNode*, Reach> known_;
};

class QuotientFinder {
 public:
  QuotientFinder(const Program& program, const Launch& launch) : reaches_(program, launch), offsets_(launch.body) {
    constexpr int64_t kLongAxis = 1 << 24;
    for (const Var& symbol : program.symbols) {
      any_sizes_ = any_sizes_.within(symbol, kSmallSpan + 1);  // A larger one makes its tensor huge.
      usual_sizes_ = usual_sizes_.within(symbol, kLongAxis + 1);
    }
  }

  std::vector<LargeQuotient> found;

  /// `is_whole` if all of `expr` goes into the index, and not just a remainder or some bits.
  void visit(const Expr& expr, bool is_whole) {
    if (!seen_.emplace(expr.get(), is_whole).second) return;
    for (const Expr& source : offsets_.sources_of(expr)) visit(source, is_whole);
    if (expr->op == Op::Load) return;
    if (is_large(expr, is_whole)) found.push_back({expr, reaches_.of(expr->operands[0]).most});
    const bool passes = expr->op >= Op::Add && expr->op <= Op::Negate && !keeps_part(expr->op);
    for (const Expr& operand : expr->operands)
      visit(operand, is_whole && (passes || expr->op == Op::Cast || expr->op == Op::Select));
  }

 private:
  bool is_large(const Expr& step, bool is_whole) {
    if (step->type != DType::Int32 || (!is_quotient(step->op) && !keeps_part(step->op))) return false;
    const bool is_remainder = step->op == Op::FloorModulo || step->op == Op::TruncModulo;
    if (step->op == Op::BitAnd || (is_remainder && is_power_of_two(step->operands[1].constant().value_or(0))))
      return false;
    const Reach dividend = reaches_.of(step->operands[0]);
    if (!dividend.is_product || dividend.is_hashed) return false;
    if (dividend.may_hash && !(is_whole && is_quotient(step->op))) return false;
    if (!dividend.most) return dividend.is_scaled;
    // From one size of tile to another, the factors cancel. Few of those are worth a test in each call.
    const bool cancels = !dividend.is_scaled && is_power_of_two(step->operands[1].constant().value_or(0));
    return (cancels ? usual_sizes_ : any_sizes_).bounds(dividend.most).most > INT32_MAX;
  }

  Reaches reaches_;
  Offsets offsets_;
  Facts any_sizes_, usual_sizes_;
  std::set<std::pair<const ExprNode*, bool>> seen_;
};

}  // namespace

std::vector<LargeQuotient> large_quotients(const Program& program, const Launch& launch) {
  bool divides = false;
  if (launch.body)
    walk_exprs(launch.body, [&](const Expr& node) { divides |= is_quotient(node->op) || keeps_part(node->op); });
  if (!divides) return {};
  QuotientFinder finder(program, launch);
  walk(launch.body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt)) {
      for (const Expr& start : access.starts) finder.visit(start, true);
    }
    if (stmt.is<For, Parallel>()) visit_fields(stmt, {.expr = [&](const Expr& bound) { finder.visit(bound, true); }});
    if (const auto* loop = stmt.as<While>();
        loop && (loop->condition->op == Op::Less || loop->condition->op == Op::LessEqual)) {
      for (const Expr& side : loop->condition->operands) finder.visit(side, true);
    }
  });
  return finder.found;
}

Launch widen_quotients(Launch launch, const Context& context) {
  std::vector<LargeQuotient> quotients = large_quotients(context.program, launch);
  std::erase_if(quotients, [&](const LargeQuotient& quotient) {
    return quotient.reach && std::ranges::any_of(context.program.assumptions, [&](const Assumption& fact) {
             return fact.most <= INT32_MAX && same(fact.value, quotient.reach);
           });
  });
  if (quotients.empty()) return launch;
  Offsets offsets(launch.body);
  for (const LargeQuotient& quotient : quotients) offsets.need_all(quotient.step);
  launch.body = offsets.widened(launch.body);
  return launch;
}

}  // namespace tegula
