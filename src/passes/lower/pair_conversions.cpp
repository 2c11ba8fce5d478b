// Converts two neighbouring elements at once, on a target that computes on pairs of 16-bit floats.
//
//   for m in 8: y[m] = half(x[m]) * s   =>   for m in 4: { w = pair_from_float8(x[2m], x[2m + 1]) * (s, s); y[2m] =
//   low(w); ... }
//
// Codes that `cheapen_casts` turns into floats are masked and flipped in both halves of a word together. Runs on each
// thread's unrolled loops, before `simplify` rewrites their masks and shifts.
#include <algorithm>
#include <map>

#include "analysis/address.h"
#include "analysis/effects.h"
#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/lower/lower.h"

namespace tegula {
namespace {

constexpr int64_t kBothHalves = 0x10001;

bool is_paired_float8(DType type) { return type == DType::Float8E4M3 || type == DType::Float8E5M2; }
bool is_half_width(DType type) { return is_float(type) && bits_of(type) == 16; }

DType bits_type(DType type) { return bytes_of(type) == 1 ? DType::UInt8 : DType::UInt16; }

bool starts_a_pair(const Expr& node) {
  if (node->op == Op::Reinterpret) return is_half_width(node->type) && node->operands[0]->op == Op::Cast;
  return node->op == Op::Cast && (is_paired_float8(node->type) || is_paired_float8(node->operands[0]->type));
}

/// Walks an even iteration and the next one side by side.
class PairFinder {
 public:
  explicit PairFinder(Facts facts) : facts_(std::move(facts)) {}

  Stmts steps;
  bool gains = false;

  void add(Stmt even, Stmt odd) {
    where_ = even.where();
    if (const auto* let = even.as<Let>()) {
      const auto [first, second] = paired(let->value, odd.as<Let>()->value);
      if (first.get() == newest_lane_.get()) words_[let->variable.get()] = newest_word_;
      if (is_integer(first->type)) names_[let->variable.get()] = {first, second};
      facts_ = facts_.after(even).after(odd);
      steps.insert(steps.end(), {even.with(&Let::value, first), odd.with(&Let::value, second)});
    } else {
      const auto [first, second] = paired(even.as<Store>()->value, odd.as<Store>()->value);
      const auto together = as_one(even.as<Store>()->to, odd.as<Store>()->to);
      if (together && first.get() == newest_lane_.get()) {
        steps.push_back(assign(*together, newest_word_, where_));
      } else {
        steps.insert(steps.end(), {even.with(&Store::value, first), odd.with(&Store::value, second)});
      }
      // A name's value may have read what is now overwritten.
      std::erase_if(names_,
                    [&](const auto& name) { return effects_of(name.second.first).conflicts(effects_of(even)); });
    }
  }

 private:
  using Both = std::pair<Expr, Expr>;

  static bool are_alike(const Expr& even, const Expr& odd) {
    return even->op == odd->op && even->type == odd->type && even->operands.size() == odd->operands.size() &&
           (even->operands.empty() || even->operands[0]->type == odd->operands[0]->type);
  }

  /// Two neighbours in registers as one element of twice the width. A device's compiler would move each half.
  std::optional<Element> as_one(const Element& even, const Element& odd) const {
    const Buffer& buffer = even.buffer;
    if (buffer != odd.buffer || buffer->scope != Scope::Local || root(buffer)->tiles || bytes_of(buffer->type) > 2)
      return std::nullopt;
    const int64_t count = volume(constant_shape(buffer));
    const Expr offset = offset_of(even);
    if (count % 2 != 0 || !facts_.divisible(offset, 2) || !facts_.prove(equal(offset + 1, offset_of(odd))))
      return std::nullopt;
    return Element{
        flat_view(buffer, bytes_of(buffer->type) == 1 ? DType::UInt16 : DType::UInt32, count / 2), {offset / 2}, true};
  }

  /// The low bits of two values, `distance` apart in a UInt32.
  Expr side_by_side(const Expr& even, const Expr& odd, int distance) const {
    const auto source = [](const Expr& value) {
      return value->op == Op::Cast && value->operands[0]->type == DType::Int8 && value->type == DType::UInt8
                 ? value->operands[0]
                 : value;
    };
    const bool are_loads = source(even)->op == Op::Load && source(odd)->op == Op::Load && even->type != DType::Int8;
    if (const auto both = are_loads ? as_one(element_of(source(even)), element_of(source(odd))) : std::nullopt) {
      const Expr word = cast(DType::UInt32, load(*both));
      if (bits_of(even->type) == distance) return word;
      return binary(Op::BitAnd, binary(Op::BitOr, word, binary(Op::ShiftLeft, word, 8)), 0xff * kBothHalves);
    }
    const auto bits = [&](const Expr& value) {
      const DType type = distance == 8 ? DType::UInt8 : DType::UInt16;
      return cast(DType::UInt32, is_float(value->type) ? reinterpret(type, value) : cast(type, value));
    };
    return binary(Op::BitOr, bits(even), binary(Op::ShiftLeft, bits(odd), distance));
  }

  Both lanes_of(const Expr& word, DType type) {
    gains = true;
    const Var pair("pair", DType::UInt32);
    steps.emplace_back(Let{pair, word}, where_);
    const auto lane = [&](int shift) {
      return reinterpret(type, cast(bits_type(type), binary(Op::ShiftRight, pair, shift)));
    };
    newest_word_ = pair;
    newest_lane_ = lane(0);
    return {newest_lane_, lane(bits_of(type))};
  }

  /// Two fields of one integer, each in the low bits of a half of a word. They are neighbours, such as the halves of a
  /// byte, or lie that far apart already.
  Expr spread_fields(const Expr& even, const Expr& odd, int64_t mask) const {
    const auto source = [&](const Expr& field) -> Both {
      return field->op == Op::ShiftRight ? Both(field->operands[0], field->operands[1]) : Both(field, 0);
    };
    const auto [first, first_shift] = source(even);
    const auto [second, second_shift] = source(odd);
    const int64_t width = facts_.simplify(second_shift - first_shift).constant().value_or(0);
    constexpr int64_t kWidestField = 5;
    const bool are_spread = width == 16 && bits_of(even->type) >= 32;
    if (width < 1 || (width > kWidestField && !are_spread) || mask < 0 || mask >= 1 << width ||
        !same(facts_.simplify(first), facts_.simplify(second))) {
      return {};
    }
    if (are_spread) return binary(Op::BitAnd, cast(DType::UInt32, even), mask * kBothHalves);
    const Expr fields = binary(Op::BitAnd, cast(DType::UInt32, even), (1 << 2 * width) - 1);
    return binary(Op::BitAnd, fields * ((1 << (16 - width)) + 1), mask * kBothHalves);
  }

  /// The low 16 bits of two integers as one word.
  Expr low_halves(const Expr& even, const Expr& odd) const {
    if (const auto name = names_.find(even.get()); name != names_.end())
      return low_halves(name->second.first, name->second.second);
    if (!are_alike(even, odd) || even->operands.empty() || bits_of(even->type) < 16) return side_by_side(even, odd, 16);
    const Exprs& first = even->operands;
    const Exprs& second = odd->operands;
    if (even->op == Op::Cast &&
        (first[0]->type == DType::UInt8 || (is_integer(first[0]->type) && bits_of(first[0]->type) >= 16)))
      return low_halves(first[0], second[0]);
    const auto constant = same(first.back(), second.back()) ? first.back().constant() : std::nullopt;
    if (even->op == Op::BitAnd && constant) {
      if (Expr fields = spread_fields(first[0], second[0], *constant)) return fields;
    }
    if (even->op == Op::BitAnd || even->op == Op::BitOr || even->op == Op::BitXor)
      return binary(even->op, low_halves(first[0], second[0]), low_halves(first[1], second[1]));
    if (even->op == Op::ShiftLeft && constant && *constant >= 0 && *constant < 16) {
      const Expr shifted = binary(Op::ShiftLeft, low_halves(first[0], second[0]), *constant);
      return binary(Op::BitAnd, shifted, integer((0xffff << *constant & 0xffff) * kBothHalves, DType::UInt32));
    }
    return side_by_side(even, odd, 16);
  }

  /// Two 16-bit floats as a word, if a conversion in them gains by that; else null.
  Expr as_word(const Expr& even, const Expr& odd) {
    if (!is_half_width(even->type)) return {};
    if (const auto name = words_.find(even.get()); name != words_.end()) return name->second;
    if (!are_alike(even, odd) || even->operands.empty()) return {};
    const Exprs& first = even->operands;
    const Exprs& second = odd->operands;
    if (even->op == Op::Reinterpret && starts_a_pair(even)) return low_halves(first[0], second[0]);
    if (even->op == Op::Cast && even->type == DType::Float16 && is_paired_float8(first[0]->type)) {
      const auto [low, high] = paired(first[0], second[0]);
      return call(Function::PairFromFloat8, {side_by_side(low, high, 8), real(0, low->type)});
    }
    if (even->op != Op::Add && even->op != Op::Subtract && even->op != Op::Multiply) return {};
    Exprs words{as_word(first[0], second[0]), as_word(first[1], second[1])};
    if (!words[0] && !words[1]) return {};
    for (size_t side = 0; side < words.size(); ++side) {
      if (words[side]) continue;
      const auto [low, high] = paired(first[side], second[side]);
      words[side] = side_by_side(low, high, 16);
    }
    const Function function = even->op == Op::Add        ? Function::PairAdd
                              : even->op == Op::Subtract ? Function::PairSubtract
                                                         : Function::PairMultiply;
    return call(function, {words[0], words[1], real(0, even->type)});
  }

  Both paired(const Expr& even, const Expr& odd) {
    if (const Expr word = as_word(even, odd)) return lanes_of(word, even->type);
    if (!are_alike(even, odd) || even->op == Op::Load) return {even, odd};
    const DType from = even->op == Op::Cast ? even->operands[0]->type : DType::Bool;
    if (is_paired_float8(from)) {
      const auto [low, high] = paired(cast(DType::Float16, even->operands[0]), cast(DType::Float16, odd->operands[0]));
      return narrowed(low, high, even->type);
    }
    Exprs first = even->operands;
    Exprs second = odd->operands;
    for (size_t index = 0; index < (is_lazy(even->op) ? 1 : first.size()); ++index)
      std::tie(first[index], second[index]) = paired(first[index], second[index]);
    if (is_float(from)) return narrowed(first[0], second[0], even->type);
    return {with_operands(even, first), with_operands(odd, second)};
  }

  /// Two floats, cast to `type`.
  Both narrowed(const Expr& even, const Expr& odd, DType type) {
    if (!is_paired_float8(type) || even->type == DType::Float64) return {cast(type, even), cast(type, odd)};
    const auto bits = [](const Expr& value) { return reinterpret(DType::UInt32, cast(DType::Float32, value)); };
    return lanes_of(call(Function::PairToFloat8, {bits(even), bits(odd), real(0, type)}), type);
  }

  Facts facts_;
  SourceLocation where_;
  Expr newest_word_, newest_lane_;
  std::map<const ExprNode*, Both> names_;
  std::map<const ExprNode*, Expr> words_;  ///< The variable that holds a name and its neighbour together.
};

/// Whether the statements of two iterations may take turns: they only bind names, and store to elements that nothing
/// else in the loop touches.
bool can_interleave(const For& loop, const Facts& facts) {
  std::vector<Access> accesses;
  for (const Stmt& stmt : statements_of(loop.body)) {
    if (!stmt.is<Let, Store>()) return false;
    const std::vector<Access> own = own_accesses(stmt);
    accesses.insert(accesses.end(), own.begin(), own.end());
  }
  Exprs loads;
  walk_exprs(loop.body, [&](const Expr& node) {
    if (node->op == Op::Load) loads.push_back(node);
  });
  return std::ranges::all_of(statements_of(loop.body), [&](const Stmt& stmt) {
    const auto* store = stmt.as<Store>();
    if (!store) return true;
    const Effects writes{.writes = {root(store->to.buffer)}};
    const auto is_hit = [&](const Access& access) { return writes.clobbers_in_place(access.buffer); };
    const auto hits = std::ranges::count_if(accesses, is_hit);
    if (hits == 1) return true;
    const Expr& index = store->to.indices.back();
    const auto is_own = [&](const Expr& node) { return same(node, load(store->to)); };
    const Var pair("pair");
    const Expr step =
        substitute(index, {{loop.variable, pair * 2 + 1}}) - substitute(index, {{loop.variable, pair * 2}});
    return hits == 1 + std::ranges::count_if(loads, is_own) &&
           facts.within(pair, loop.extent / 2).prove(equal(step, 1));
  });
}

Stmt pair_iterations(const Stmt& stmt, const Facts& facts) {
  const auto* loop = stmt.as<For>();
  if (!loop || !loop->body || loop->unroll == 0 || loop->extent.constant().value_or(1) % 2 != 0) return stmt;
  bool converts = false;
  for (const Stmt& inner : statements_of(loop->body)) {
    if (inner.is<Let, Store>())
      walk_exprs(inner, [&](const Expr& node) { converts = converts || starts_a_pair(node); });
  }
  if (!converts || !can_interleave(*loop, facts)) return stmt;
  For result = *loop;
  result.extent = loop->extent / 2;
  const Stmts even = statements_of(substitute(loop->body, {{loop->variable, loop->variable * 2}}));
  const Stmts odd = statements_of(duplicate(substitute(loop->body, {{loop->variable, loop->variable * 2 + 1}})));
  PairFinder finder(facts.within(loop->variable, result.extent));
  for (size_t index = 0; index < even.size(); ++index) finder.add(even[index], odd[index]);
  result.body = block(finder.steps);
  return finder.gains ? Stmt(result, stmt.where()) : stmt;
}

}  // namespace

Launch pair_conversions(Launch launch, const Context& context) {
  bool converts = false;
  walk_exprs(launch.body, [&](const Expr& node) { converts = converts || starts_a_pair(node); });
  if (converts && context.target.computes_pairs)
    launch.body = rewrite(launch.body, context.facts(launch), pair_iterations);
  return launch;
}

}  // namespace tegula
