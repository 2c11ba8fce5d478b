// Gives each GEMM the best matrix unit that can take it and a partition over the team, and fixes the layouts of the
// fragments that the unit touches. A GEMM that no unit can take becomes a loop of multiply-adds.
#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "ir/loops.h"
#include "ir/print.h"
#include "passes/cost/resources.h"
#include "passes/select/select.h"
#include "passes/select/unit_forms.h"
#include "passes/shared/gemm_layouts.h"
#include "passes/shared/scaled_operands.h"
#include "passes/shared/sparse_operands.h"
#include "passes/shared/tensor_tiles.h"

namespace tegula {
namespace {

/// Uses as many groups as the tile has room for, arranged as the policy asks.
void partition(Gemm& gemm, int groups, WarpPolicy policy) {
  const auto merit = [&](int64_t rows, int64_t columns) {
    const int64_t squareness = -(gemm.m() / rows + gemm.n() / columns);
    return std::pair(rows * columns, policy == WarpPolicy::FullRow      ? rows
                                     : policy == WarpPolicy::FullColumn ? columns
                                                                        : squareness);
  };
  gemm.groups_m = gemm.groups_n = 1;
  for (int rows = groups; rows > 0; --rows) {
    for (int columns = groups / rows; columns > 0; --columns) {
      if (gemm.m() / gemm.unit->m % rows != 0 || gemm.n() / gemm.unit->n % columns != 0) continue;
      if (merit(rows, columns) <= merit(gemm.groups_m, gemm.groups_n)) continue;
      gemm.groups_m = rows;
      gemm.groups_n = columns;
    }
  }
}

Stmt multiply_add(const Stmt& stmt) {
  Gemm gemm = *stmt.as<Gemm>();
  const SourceLocation& where = stmt.where();
  const DType type = gemm.c.buffer->type;
  Stmts steps;
  for (Region* operand : {&gemm.a, &gemm.b}) {
    if (operand->buffer->scope == Scope::Fragment) steps.push_back(stage(*operand, Scope::Shared, where));
  }
  steps.push_back(when(gemm.clear, {Fill{gemm.c, number(0, type)}, where}));
  steps.push_back(repeat("k", gemm.k(), [&](const Expr& k) {
    const auto body = [&](const Exprs& at) {
      const Expr left = cast(type, load(OperandView(gemm, Role::A).at(at[0], k)));
      const Expr right = cast(type, load(OperandView(gemm, Role::B).at(at[1], k)));
      return assign(gemm.c.at(at[0], at[1]), load(gemm.c.at(at[0], at[1])) + left * right, where);
    };
    return parallel({gemm.m(), gemm.n()}, body, where);
  }));
  return block(steps);
}

/// The fragments that may differ from one iteration of a loop to the next.
BufferSet varying_fragments(const Stmt& body) {
  return written_from(body, [](const Stmt& /*stmt*/, const Effects& own) {
    return std::ranges::any_of(
        own.reads, [](const Buffer& read) { return read->scope != Scope::Fragment && read->scope != Scope::Local; });
  });
}

/// See `Quirks::reuses_invariant_operands`.
bool is_invariant_operand(const Gemm& gemm, const BufferSet& varying) {
  return gemm.unit->asynchronous && gemm.a.buffer->scope == Scope::Fragment && !varying.contains(root(gemm.a.buffer));
}

class Selector {
 public:
  /// The fragments that it keeps in tensor memory may take `tensor_room` columns.
  Selector(const Launch& launch, const Context& context, int64_t tensor_room)
      : launch_(launch),
        context_(context),
        punned_(punned_buffers(launch.body)),
        forms_(launch.body, context.target),
        tensor_room_(tensor_room) {
    // An accumulator can become a left operand without moving only if every warp holds whole rows.
    prefers_rows_ = any_of(launch.body, [](const Stmt& stmt) {
      return stmt.is<Gemm>() && stmt.as<Gemm>()->a.buffer->scope == Scope::Fragment;
    });
  }

  Stmt choose(const Stmt& stmt, const Site& site) {
    Gemm gemm = *stmt.as<Gemm>();
    Report::Entry entry{stmt.where(),
                        text("{} += {} @ {}", gemm.c.buffer->name, gemm.a.buffer->name, gemm.b.buffer->name)};
    std::vector<std::string> reasons;
    std::string refused;
    const MatrixUnit::Types types{gemm.a.buffer->type, gemm.b.buffer->type, gemm.c.buffer->type};
    const std::vector<const MatrixUnit*> units = !gemm.scales.empty() ? std::vector{gemm.unit}
                                                 : gemm.pattern       ? context_.target.sparse_units
                                                                      : context_.target.units;
    for (const MatrixUnit* unit : units) {
      if (!gemm.packed && !accepts(*unit, types)) {
        const auto stands_in = [&](const MatrixUnit* other) {
          return other->name == unit->name && accepts(*other, types);
        };
        if (std::ranges::none_of(units, stands_in) && std::exchange(refused, unit->name) != unit->name) {
          reasons.push_back(text("not {}, as it does not multiply {} by {} into {}", unit->name, name_of(types.a),
                                 name_of(types.b), name_of(types.c)));
        }
        continue;
      }
      gemm.unit = unit;
      std::string obstacle = try_unit(gemm, site);
      if (obstacle.empty() && unit->in_tensor_memory) obstacle = take_tensor_room(gemm, site);
      if (obstacle.empty()) {
        if (!gemm.pattern && gemm.scales.empty()) take_best_form(gemm, site);
        entry.choice = text("{}.m{}n{}k{}", unit->name, instruction_height(gemm), instruction_width(gemm), unit->k);
        reasons.insert(reasons.begin(),
                       text("{} x {} groups of {} threads", gemm.groups_m, gemm.groups_n, unit->threads));
        entry.reason = join(reasons, "; ");
        context_.report.gemms.push_back(std::move(entry));
        return {std::move(gemm), stmt.where()};
      }
      if (std::exchange(refused, unit->name) == unit->name) reasons.pop_back();
      reasons.push_back(text("not {}, as {}", unit->name, obstacle));
    }
    if (!gemm.scales.empty()) internal_error("a scaled GEMM has lost its unit", stmt.where());
    if (gemm.pattern) {
      Gemm dense = *stmt.as<Gemm>();
      const Stmt expansion = expand_sparse_operand(dense, stmt.where());
      context_.report.schedule.push_back({stmt.where(), gemm.a.buffer->name, "written out with its zeros",
                                          reasons.empty() ? "the target has no sparse unit" : join(reasons, "; ")});
      return block({expansion, choose({std::move(dense), stmt.where()}, site)});
    }
    entry.choice = "fma";
    entry.reason =
        reasons.empty() ? text("no matrix unit takes {}", name_of(gemm.a.buffer->type)) : join(reasons, "; ");
    context_.report.gemms.push_back(std::move(entry));
    return multiply_add(stmt);
  }

 private:
  /// Changes to the best other form of the GEMM's unit that keeps its partition.
  void take_best_form(Gemm& gemm, const Site& site) const {
    for (const MatrixUnit* form : forms_.better_for(gemm)) {
      Gemm other = gemm;
      other.unit = form;
      if (!try_unit(other, site).empty() || other.groups_m != gemm.groups_m || other.groups_n != gemm.groups_n)
        continue;
      gemm.unit = form;
      return;
    }
  }

  /// Partitions the GEMM for its unit, and says what stands in the way, if anything.
  std::string try_unit(Gemm& gemm, const Site& site) const {
    const MatrixUnit& unit = *gemm.unit;
    if (gemm.c.buffer->scope == Scope::Tensor) return "";  // `place_in_tensor_memory` has tried the first unit.
    if (unit.asynchronous && !context_.program.options.allow_asynchronous_units) return "pass_configs turns it off";
    if (site.team.first % unit.threads != 0 || site.team.count < unit.threads) {
      return text("it needs {} threads", unit.threads);
    }
    if (unit.opaque && launch_.threads % unit.threads != 0)
      return text("the block's {} threads are no whole warps", launch_.threads);
    if (gemm.m() % unit.m != 0 || gemm.n() % unit.n != 0 || gemm.k() % unit.k != 0 || gemm.k() == 0) {
      return text("{}x{}x{} is no multiple of {}x{}x{}", gemm.m(), gemm.n(), gemm.k(), unit.m, unit.n, unit.k);
    }
    const bool by_rows = gemm.policy == WarpPolicy::Square && (prefers_rows_ || unit.widest_n > unit.n);
    partition(gemm, site.team.count / unit.threads, by_rows ? WarpPolicy::FullRow : gemm.policy);
    if (context_.target.quirks.reuses_invariant_operands && context_.budget.is_short() && !site.loops.empty() &&
        is_invariant_operand(gemm, varying_fragments(site.loops.back()))) {
      return text("`{}` never changes, and there is no room for it in shared memory", gemm.a.buffer->name);
    }
    if (unit.opaque) return "";  // `feed_opaque_units` brings it any operand.
    if (registers_to_issue({gemm, {}}) > context_.target.registers_on_entry(launch_.threads)) {
      return text("{} threads have too few registers each", launch_.threads);
    }
    for (const Role role : {Role::A, Role::B}) {
      const Buffer& buffer = OperandView(gemm, role).region.buffer;
      if (!reads_in_place(gemm, role)) {
        if (operand_of(unit, role).registers || reads_twin(gemm, role)) continue;
        return text("`{}` is not in shared memory", buffer->name);
      }
      const auto readable = [&](const Placement& one) {
        return can_read_swizzled(gemm, role, one.swizzle_bytes, site.facts);
      };
      if (std::ranges::none_of(possible_placements(root(buffer), punned_), readable)) {
        return text("it cannot read {} in its order, at its offset or with its layout",
                    to_string(OperandView(gemm, role).region));
      }
    }
    return "";
  }

  /// Counts the columns of the GEMM's fragments as taken, or says what stands in the way.
  std::string take_tensor_room(const Gemm& gemm, const Site& site) {
    if (!site.team.are_whole(context_.target.warp_size)) return "only whole warps can start it";
    if (!gemm.paired && any_of(launch_.body, is_paired)) return "two blocks share other products of this kernel";
    BufferSet added = tensor_residents({gemm, {}});
    std::erase_if(added, [&](const Buffer& fragment) {
      return fragment->scope == Scope::Tensor || in_tensor_memory_.contains(fragment);
    });
    int64_t columns = 0;
    for (const Buffer& fragment : added) {
      const Region& matrix = fragment == gemm.c.buffer ? gemm.c : gemm.a;
      columns += tensor_columns(matrix.extents, fragment->type);
    }
    if (columns > tensor_room_)
      return text("it needs {} columns of tensor memory, and {} are free", columns, tensor_room_);
    tensor_room_ -= columns;
    in_tensor_memory_.merge(added);
    return "";
  }

  const Launch& launch_;
  const Context& context_;
  BufferSet punned_;
  UnitForms forms_;
  BufferSet in_tensor_memory_;
  int64_t tensor_room_;
  bool prefers_rows_;
};

/// Gives a GEMM its left operand in a shared tile whose rows run along K, which every unit reads. Returns the copy.
Stmt stage_along_k(Gemm& gemm, const SourceLocation& where) {
  if (!gemm.transpose_a) return stage(gemm.a, Scope::Shared, where);
  const Buffer& source = gemm.a.buffer;
  const int64_t depth = gemm.a.extents.end()[-2];
  const Buffer tile = make_buffer(source->name + "_tile", source->type, Scope::Shared, {gemm.m(), depth}, where);
  const auto each = [&](const Exprs& at) {
    return assign({tile, {at[1], at[0]}}, load(gemm.a.at(at[0], at[1])), where);
  };
  Stmt copy = parallel({depth, gemm.m()}, each, where);
  gemm.a = Region::whole(tile);
  gemm.transpose_a = false;
  return copy;
}

/// Makes the GEMMs of a loop read their invariant operands from shared memory.
Stmt share_invariant_operands(const Stmt& loop) {
  const BufferSet varying = varying_fragments(loop);
  const Effects effects = effects_of(loop);
  Stmts before;
  const Stmt changed_loop = rewrite_each<Gemm>(loop, [&](Gemm gemm, const Stmt& stmt) {
    const Buffer source = root(gemm.a.buffer);
    if (!is_invariant_operand(gemm, varying)) return stmt;
    const bool hoists = !effects.writes.contains(source) && gemm.a.is_whole() && !contains<Team>(loop);
    Stmt copy = stage_along_k(gemm, stmt.where());
    if (hoists) before.push_back(std::exchange(copy, {}));
    return block({copy, {std::move(gemm), stmt.where()}});
  });
  before.push_back(changed_loop);
  return block(before);
}

/// Hands out layouts, first come first served. A GEMM that comes too late works on a copy.
class LayoutClaims {
 public:
  bool claim(const Region& region, const Layout& layout) {
    if (!is_plain_fragment(region)) return false;
    const Buffer& buffer = region.buffer;
    if (buffer->layout) return buffer->layout == layout;
    if (!claimed_.contains(buffer)) claimed_[buffer] = changed(buffer, [&](BufferNode& node) { node.layout = layout; });
    return claimed_[buffer]->layout == layout;
  }

  Stmt claim_accumulator(const Stmt& stmt, const Site& site) {
    const Gemm& gemm = *stmt.as<Gemm>();
    if (gemm.c.buffer->scope == Scope::Tensor) return stmt;
    const Layout layout = accumulator_layout(gemm, site.team.first);
    if (claim(gemm.c, layout)) return stmt;
    const Buffer sums = changed(gemm.c.buffer, [&](BufferNode& node) {
      node.name += "_sums";
      node.layout = layout;
    });
    return accumulate_in(sums, stmt);
  }

  Stmt claim_operands(const Stmt& stmt, const Site& site) {
    Gemm gemm = *stmt.as<Gemm>();
    Stmts steps;
    for (const Role role : {Role::A, Role::B}) {
      Region& operand = role == Role::A ? gemm.a : gemm.b;
      if (operand.buffer->scope != Scope::Fragment) continue;
      if (!operand_of(*gemm.unit, role).registers && !reads_twin(gemm, role)) continue;
      const Layout layout = operand_layout(gemm, role, gemm.k(), site.team.first);
      if (!claim(operand, layout)) steps.push_back(stage(operand, Scope::Fragment, stmt.where(), layout));
    }
    if (gemm.pattern) steps.push_back(fetch_pattern(gemm, site.team.first, stmt.where()));
    if (!gemm.scales.empty() && !gemm.signalled) steps.push_back(fetch_scales(gemm, site, stmt.where()));
    steps.emplace_back(std::move(gemm), stmt.where());
    return block(steps);
  }

  Stmt apply(const Stmt& body) const { return replace_buffers(body, claimed_); }

 private:
  BufferMap claimed_;
};

Launch with_units(Launch launch, const Context& context, int64_t tensor_room) {
  const auto on_gemms = [&](const std::function<Stmt(const Stmt&, const Site&)>& change) {
    launch.body = context.rewrite(
        launch, [&](const Stmt& stmt, const Site& site) { return stmt.is<Gemm>() ? change(stmt, site) : stmt; });
  };
  Selector selector(launch, context, tensor_room);
  on_gemms([&](const Stmt& stmt, const Site& site) { return selector.choose(stmt, site); });
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& /*site*/) {
    const bool is_at_risk = context.target.quirks.reuses_invariant_operands && stmt.is<For, While>();
    return is_at_risk && contains<Gemm>(stmt) ? share_invariant_operands(stmt) : stmt;
  });
  LayoutClaims claims;
  on_gemms([&](const Stmt& stmt, const Site& site) { return claims.claim_accumulator(stmt, site); });
  on_gemms([&](const Stmt& stmt, const Site& site) { return claims.claim_operands(stmt, site); });
  launch.body = claims.apply(launch.body);
  return launch;
}

}  // namespace

Launch select_units(Launch launch, const Context& context) {
  if (!contains<Gemm>(launch.body)) return launch;
  // The copies that settle a conflict of layouts take columns too, which shows only at the end.
  const Report before = context.report;
  for (int64_t room = context.target.tensor_columns - tensor_columns(launch.body);; context.report = before) {
    Launch selected = with_units(launch, context, room);
    const int64_t excess = tensor_columns(selected.body) - context.target.tensor_columns;
    if (excess <= 0) return selected;
    room = std::max<int64_t>(room - excess, 0);
  }
}

}  // namespace tegula
