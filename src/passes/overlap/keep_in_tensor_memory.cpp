// Gives each fragment that a unit takes from tensor memory a twin there, and copies between the two only where the
// program turns from products to arithmetic or back.
//
//   fill(c, 0); for k: gemm(a, b, c); C[...] = c   =>   for k: gemm(a, b, c', clear=k == 0); copy(c', c); C[...] = c
//
// Until here a GEMM sums into a fragment on every target, so the passes that order and divide its work need know no
// more.
#include <algorithm>
#include <map>
#include <utility>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/jumps.h"
#include "passes/overlap/overlap.h"
#include "passes/shared/tensor_tiles.h"

namespace tegula {
namespace {

bool multiplies_with(const Stmt& stmt, const Buffer& fragment) {
  return any_of(stmt, [&](const Stmt& inner) { return is_tensor_gemm(inner) && buffers_in(inner).contains(fragment); });
}

bool computes_with(const Stmt& stmt, const Buffer& fragment) {
  const auto names_it = [&](const Access& access) { return root(access.buffer) == fragment; };
  return any_of(stmt, [&](const Stmt& inner) {
    return !is_tensor_gemm(inner) && std::ranges::any_of(own_accesses(inner), names_it);
  });
}

/// `stmt`, with its first product on `sums` clearing them if `condition` holds. Null unless there is surely such a
/// product, and nothing uses them before it. The outermost loop alone `may_skip`.
Stmt clearing_first(const Stmt& stmt, const Buffer& sums, const Expr& condition, const Facts& facts, bool may_skip) {
  if (const auto* gemm = stmt.as<Gemm>())
    return gemm->c.buffer == sums ? stmt.with(&Gemm::clear, either(condition, gemm->clear)) : Stmt();
  const auto* loop = stmt.as<For>();
  if (!loop || jumps_out(loop->body) || !(may_skip || facts.prove(loop->extent > 0))) return {};
  Stmts body = statements_of(loop->body);
  Stmt& first = *std::ranges::find_if(body, [&](const Stmt& inner) { return buffers_in(inner).contains(sums); });
  first = clearing_first(first, sums, both(condition, equal(loop->variable, 0)), facts, false);
  return first ? stmt.with(&For::body, block(body)) : Stmt();
}

/// Leaves each zero fill before a loop of products to the first of them, so that no zeros need be copied.
Stmt fold_fills_into_loops(const Block& sequence, Facts facts) {
  Stmts body = sequence.body;
  std::map<Buffer, Stmt*, BufferOrder> fills;  // Of the tiles that nothing has touched since.
  for (Stmt& stmt : body) {
    const Stmt original = stmt;
    Stmts if_skipped;
    for (const Buffer& buffer : buffers_in(original)) {
      const auto fill = fills.extract(buffer);
      if (!fill || !stmt.is<For>() || computes_with(stmt, buffer)) continue;
      Stmt& zeros = *fill.mapped();
      const Expr condition = zeros.is<If>() ? zeros.as<If>()->condition : boolean(true);
      if (const Stmt folded = clearing_first(stmt, buffer, condition, facts, true)) {
        stmt = folded;
        if_skipped.push_back(when(facts.simplify(stmt.as<For>()->extent <= 0), std::exchange(zeros, {})));
      }
    }
    stmt = block({stmt, block(if_skipped)});
    if (jumps_out(original)) fills.clear();
    const auto* branch = original.as<If>();
    const bool is_plain_test = branch && !branch->otherwise && !branch->condition->reads_memory;
    if (const Buffer tile = cleared_by(is_plain_test ? branch->then : original)) fills[tile] = &stmt;
    facts = facts.after(original);
  }
  return block(body);
}

/// Which copies of a fragment are up to date. Both are while it holds nothing.
struct Whereabouts {
  bool in_registers = true;
  bool in_twin = true;
};
constexpr Whereabouts kInRegisters{true, false};
constexpr Whereabouts kInTwin{false, true};

class Twin {
 public:
  explicit Twin(const Buffer& fragment)
      : fragment_(fragment),
        twin_(changed(make_buffer(fragment->name + "_cells", fragment->type, Scope::Tensor, constant_shape(fragment),
                                  fragment->where),
                      [](BufferNode& node) { node.self_ordered = true; })) {}

  /// `body` with its copies. If `jumps_matter`, the fragment is in registers at each jump out of it.
  Stmt place(const Stmt& body, Whereabouts& now, bool jumps_matter) const {
    Stmts result;
    for (const Stmt& stmt : statements_of(body)) {
      const bool jumps = jumps_matter && jumps_out(stmt);
      const bool multiplies = multiplies_with(stmt, fragment_);
      const bool computes = computes_with(stmt, fragment_);
      if (multiplies && (computes || jumps)) {
        result.push_back(place_inside(stmt, now, jumps_matter));
        continue;
      }
      const Whereabouts side = multiplies ? kInTwin : kInRegisters;
      const Effects effects = multiplies || computes ? effects_of(stmt) : Effects();
      const bool starts_afresh = overwritten_by(stmt) == fragment_ && !effects.reads.contains(fragment_);
      if (jumps || ((multiplies || computes) && !starts_afresh)) result.push_back(bring(side, now, stmt.where()));
      result.push_back(multiplies ? replace_buffers(stmt, {{fragment_, twin_}}) : stmt);
      if (effects.writes.contains(fragment_)) now = side;
    }
    return block(result);
  }

 private:
  Stmt bring(const Whereabouts& wanted, Whereabouts& now, const SourceLocation& where) const {
    const bool stores = wanted.in_twin && !now.in_twin;
    if (!stores && !(wanted.in_registers && !now.in_registers)) return {};
    now = {};
    return {TensorCopy{Region::whole(twin_), fragment_, stores}, where};
  }

  Stmt place_inside(const Stmt& stmt, Whereabouts& now, bool jumps_matter) const {
    if (stmt.is<If>()) return place_in_branch(stmt, now, jumps_matter);
    if (stmt.is<Team>()) return stmt.with(&Team::body, place(stmt.as<Team>()->body, now, false));
    if (const auto* loop = stmt.as<For>(); loop && loop->kind == For::Kind::Blocks) {
      Whereabouts fresh;
      now = fresh;
      return stmt.with(&For::body, place(loop->body, fresh, false));
    }
    // Each iteration starts with the fragment where the one before tends to leave it.
    const Stmt& body = stmt.is<For>() ? stmt.as<For>()->body : stmt.as<While>()->body;
    const bool jumps = jumps_out(body);
    Whereabouts between = jumps ? kInRegisters : Whereabouts();
    if (!jumps) place(body, between, false);
    const Stmt before = bring(between, now, stmt.where());
    now = between;
    const Stmt placed = place(body, now, jumps);
    const Stmt round = block({placed, bring(between, now, stmt.where())});
    now = between;
    return block({before, map_fields(stmt, {.stmt = [&](const Stmt&) { return round; }})});
  }

  Stmt place_in_branch(const Stmt& stmt, Whereabouts& now, bool jumps_matter) const {
    If branch = *stmt.as<If>();
    Whereabouts other = now;
    branch.then = place(branch.then, now, jumps_matter);
    branch.otherwise = place(branch.otherwise, other, jumps_matter);
    Whereabouts common{now.in_registers && other.in_registers, now.in_twin && other.in_twin};
    if (!common.in_twin) common = kInRegisters;
    branch.then = block({branch.then, bring(common, now, stmt.where())});
    branch.otherwise = block({branch.otherwise, bring(common, other, stmt.where())});
    now = common;
    return {std::move(branch), stmt.where()};
  }

  Buffer fragment_, twin_;
};

}  // namespace

Launch keep_in_tensor_memory(Launch launch, const Context& context) {
  if (!any_of(launch.body, is_tensor_gemm)) return launch;
  launch.body = context.rewrite(launch, [](const Stmt& stmt, const Site& site) {
    return stmt.is<Block>() ? fold_fills_into_loops(*stmt.as<Block>(), site.facts) : stmt;
  });
  for (const Buffer& resident : tensor_residents(launch.body)) {
    Whereabouts start;
    if (resident->scope == Scope::Fragment) launch.body = Twin(resident).place(launch.body, start, false);
  }
  return launch;
}

}  // namespace tegula
