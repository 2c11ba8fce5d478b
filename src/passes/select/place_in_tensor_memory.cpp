// Moves the buffers that the user allocated in tensor memory there, if the target has it and its instructions can do
// all that the program does to them. Any other stays in shared memory, and its products finish at once.
//
// Runs once the teams are known, since only whole groups of threads can copy a matrix, and before units are chosen.
#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <utility>

#include "analysis/effects.h"
#include "ir/print.h"
#include "passes/select/select.h"
#include "passes/shared/gemm_layouts.h"
#include "passes/shared/tensor_tiles.h"

namespace tegula {
namespace {

/// The buffers in which this statement keeps or finds scales. The builder has checked their shapes.
BufferSet scales_in(const Stmt& stmt) {
  if (const auto* spread = stmt.as<TensorSpread>()) return {spread->to.buffer};
  if (!stmt.is<Gemm>() || stmt.as<Gemm>()->scales.empty() || !stmt.as<Gemm>()->signalled) return {};
  return {stmt.as<Gemm>()->scales[0].codes.buffer, stmt.as<Gemm>()->scales[1].codes.buffer};
}

const MatrixUnit* tensor_unit_for(const Gemm& gemm, const Target& target) {
  const MatrixUnit::Types types{gemm.a.buffer->type, gemm.b.buffer->type, gemm.c.buffer->type};
  const auto unit = std::ranges::find_if(
      target.units, [&](const MatrixUnit* one) { return one->in_tensor_memory && accepts(*one, types); });
  return unit == target.units.end() ? nullptr : *unit;
}

/// Why each buffer that asks for tensor memory cannot have it.
class TensorObstacles {
 public:
  TensorObstacles(const Launch& launch, const Context& context)
      : context_(context), punned_(punned_buffers(launch.body)) {
    // One buffer that stays behind can keep another of the same GEMM back.
    for (size_t known = SIZE_MAX; known != found.size();) {
      known = found.size();
      context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
        check(stmt, site);
        return stmt;
      });
    }
  }

  bool allow(const Buffer& buffer) const {
    return root(buffer)->asks_for_tensor_memory && !found.contains(root(buffer));
  }

  std::map<Buffer, std::string, BufferOrder> found;

 private:
  void note(const Buffer& buffer, const std::string& obstacle) {
    if (allow(buffer) && !obstacle.empty()) found.emplace(root(buffer), obstacle);
  }

  void check(const Stmt& stmt, const Site& site) {
    for (const Buffer& buffer : stmt.is<Parallel>() ? buffers_in(stmt) : BufferSet())
      note(buffer, "a loop uses its elements");
    const BufferSet scales = scales_in(stmt);
    for (const Access& access : own_accesses(stmt)) {
      if (!allow(access.buffer)) continue;
      if (context_.target.tensor_columns == 0) note(access.buffer, "the target has no tensor memory");
      if (scales.contains(access.buffer)) continue;
      if (!stmt.is<Gemm, Copy, Fill>() || access.buffer->base) note(access.buffer, "it is used other than as a matrix");
      if (allow(access.buffer)) note(access.buffer, of_region({access.buffer, access.starts, access.extents}, site));
      if (!stmt.is<Gemm>() && !site.team.are_whole(kTensorGroup))
        note(access.buffer, text("only whole groups of {} threads can copy it", kTensorGroup));
    }
    for (const Buffer& buffer : site.team.are_whole(context_.target.warp_size) ? BufferSet() : scales)
      note(buffer, "only whole warps can use it");
    const auto* gemm = stmt.as<Gemm>();
    if (!gemm) return;
    note(gemm->b.buffer, "it is a right operand");
    if (!gemm->scales.empty()) note(gemm->a.buffer, "it is a scaled operand");
    if (gemm->transpose_a) note(gemm->a.buffer, "it is a transposed operand");
    if (!allow(gemm->c.buffer)) note(gemm->a.buffer, text("`{}` is not there", gemm->c.buffer->name));
    if (allow(gemm->c.buffer)) note(gemm->c.buffer, of_product(*gemm, site));
  }

  static std::string of_region(const Region& region, const Site& site) {
    const Buffer& buffer = region.buffer;
    if (region.extents.size() < 2 || buffer->narrowed || bits_of(buffer->type) < 8 || bits_of(buffer->type) > 32)
      return "it is no matrix of elements of 8 to 32 bits";
    const int64_t rows = region.extents.end()[-2];
    const Shape shape = constant_shape(buffer);
    const int band = band_rows(shape.end()[-2]);
    const int64_t step = tensor_step(buffer->type);
    const bool fits = volume(region.extents) == rows * region.extents.back() && shape.end()[-2] % band == 0 &&
                      rows % band == 0 && band_rows(rows) == band && shape.back() % step == 0 &&
                      region.extents.back() % step == 0 && site.facts.divisible(region.starts.end()[-2], band) &&
                      site.facts.divisible(region.starts.back(), step);
    return fits ? "" : text("{} is not whole bands of {} rows by steps of {} columns", to_string(region), band, step);
  }

  std::string of_product(Gemm gemm, const Site& site) const {
    gemm.unit = tensor_unit_for(gemm, context_.target);
    if (!gemm.unit || gemm.pattern || (!gemm.scales.empty() && !gemm.signalled)) {
      return text("no unit there multiplies these {} by {} into {}", name_of(gemm.a.buffer->type),
                  name_of(gemm.b.buffer->type), name_of(gemm.c.buffer->type));
    }
    if (!context_.program.options.allow_asynchronous_units) return "pass_configs turns its unit off";
    if (!site.team.are_whole(context_.target.warp_size)) return "only whole warps can start its products";
    if (gemm.n() % gemm.unit->n != 0 || gemm.k() % gemm.unit->k != 0 || gemm.k() == 0)
      return text("{}x{} is no multiple of {}x{}", gemm.n(), gemm.k(), gemm.unit->n, gemm.unit->k);
    for (const Role role : {Role::A, Role::B}) {
      const Region& operand = OperandView(gemm, role).region;
      if (allow(operand.buffer)) continue;
      const auto readable = [&](const Placement& one) {
        return can_read_swizzled(gemm, role, one.swizzle_bytes, site.facts);
      };
      if (operand.buffer->scope != Scope::Shared ||
          std::ranges::none_of(possible_placements(root(operand.buffer), punned_), readable)) {
        return text("its unit cannot read {}", to_string(operand));
      }
    }
    return "";
  }

  const Context& context_;
  BufferSet punned_;
};

/// Whether one iteration of the loop goes along a row of a fragment, which one thread should then hold.
bool walks_along_rows(const Parallel& loop) {
  return any_of(loop.body, [](const Stmt& stmt) {
    bool walks = false;
    rewrite_elements(stmt.is<For>() ? stmt : Stmt(), [&](const Element& element) {
      walks = walks || (element.buffer->scope == Scope::Fragment && element.indices.size() == 2 &&
                        uses(element.indices.back(), stmt.as<For>()->variable));
      return element;
    });
    return walks;
  });
}

/// Spells copies and fills of tensor memory as moves of whole fragments.
class TensorCopier {
 public:
  TensorCopier(const Launch& launch, const Context& context) {
    context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
      if (stmt.is<Parallel>() && walks_along_rows(*stmt.as<Parallel>())) want_rows_.insert(site.team);
      return stmt;
    });
  }

  Stmt spell(const Stmt& stmt, const Threads& team) {
    const auto is_there = [](const Region& region) { return region.buffer->scope == Scope::Tensor; };
    const SourceLocation& where = stmt.where();
    if (const auto* fill = stmt.as<Fill>(); fill && is_there(fill->to)) {
      const Buffer values = carrier(fill->to, {}, team, where);
      return block({stmt.with(&Fill::to, Region::whole(values)), {TensorCopy{fill->to, values, true}, where}});
    }
    if (!stmt.is<Copy>()) return stmt;
    Copy copy = *stmt.as<Copy>();
    const auto through_registers = [&](Region& own, const Region& other, bool stores) -> Stmt {
      if (!is_there(own)) return {};
      const Buffer fragment = carrier(own, other, team, where);
      return {TensorCopy{std::exchange(own, Region::whole(fragment)), fragment, stores}, where};
    };
    const Stmt before = through_registers(copy.from, copy.to, false);
    const Stmt after = through_registers(copy.to, copy.from, true);
    if (!before && !after) return stmt;
    return block({before, copy.from.buffer == copy.to.buffer ? Stmt() : Stmt(copy, where), after});
  }

  BufferMap laid_out;  ///< The user's fragments that carry a matrix themselves.

 private:
  /// The fragment that carries `tile`: `other` if that can, and else a new one.
  Buffer carrier(const Region& tile, const Region& other, const Threads& team, const SourceLocation& where) {
    const Shape shape(tile.extents.end() - 2, tile.extents.end());
    const DType type = tile.buffer->type;
    const int groups = team.count / kTensorGroup;
    const auto groups_m = static_cast<int>(std::gcd(groups, shape[kRow] / kTensorRows));
    const Layout layout = want_rows_.contains(team) && band_rows(shape[kRow]) == kTensorGroup
                              ? tensor_row_layout(shape, type, groups, team.first)
                              : tensor_layout(shape, type, groups_m, groups / groups_m, team.first);
    const auto with_layout = [&](const Buffer& buffer) {
      return changed(buffer, [&](BufferNode& node) { node.layout = layout; });
    };
    if (const Buffer& given = other.buffer;
        given && is_plain_fragment(other) && given->type == type && other.extents == shape && !given->partial) {
      if (!given->layout) laid_out.try_emplace(given, with_layout(given));
      if ((given->layout ? given : laid_out.at(given))->layout == layout) return given;
    }
    return with_layout(make_buffer(tile.buffer->name + "_values", type, Scope::Fragment, shape, where));
  }

  std::set<Threads> want_rows_;
};

/// Refuses a statement that only tensor memory can serve, if one of its buffers stays behind.
void check_needs(const Stmt& stmt, const TensorObstacles& obstacles) {
  BufferSet needed = scales_in(stmt);
  if (stmt.is<Gemm>() && needs_tensor_memory(stmt)) needed.insert(stmt.as<Gemm>()->c.buffer);
  for (const Buffer& buffer : needed) {
    if (obstacles.allow(buffer)) continue;
    throw UnsupportedError(stmt.where(), "this needs `{}` in tensor memory, but {}", buffer->name,
                           obstacles.found.at(root(buffer)));
  }
}

/// A launch has products of one block or of two, but not both. The loads of a pair count their bytes on the first
/// block's barrier, if the program has the other block arrive there.
Stmt in_pairs(const Launch& launch) {
  BufferSet of_first_block;
  walk(launch.body, [&](const Stmt& stmt) {
    if (is_paired(stmt) && (launch.cluster.empty() || volume(launch.cluster) % 2 != 0)) {
      throw Error(stmt.where(), "a product of two blocks needs a cluster of an even number of them")
          .hint("use T.ClusterKernel with cluster_dims=2");
    }
    if (const auto* gemm = stmt.as<Gemm>(); gemm && !gemm->paired && gemm->c.buffer->scope == Scope::Tensor) {
      throw UnsupportedError(stmt.where(), "this product is one block's, but two blocks share another in its kernel")
          .hint("give all products in tensor memory the same use_2cta");
    }
    if (stmt.is<Arrive>() && stmt.as<Arrive>()->block) of_first_block.insert(root(stmt.as<Arrive>()->barrier.buffer));
  });
  return rewrite_each<BulkCopy>(launch.body, [&](const BulkCopy& copy, const Stmt& stmt) {
    return stmt.with(&BulkCopy::paired,
                     copy.barrier && copy.receivers == 0 && of_first_block.contains(root(copy.barrier->buffer)));
  });
}

void check_room(const Launch& launch, const Target& target) {
  const int64_t columns = tensor_columns(launch.body);
  if (columns <= target.tensor_columns) return;
  std::vector<std::string> parts;
  for (const Buffer& buffer : tensor_residents(launch.body))
    parts.push_back(text("`{}` ({})", buffer->name, tensor_columns(buffer)));
  throw UnsupportedError(launch.where,
                         "the kernel needs {} columns of tensor memory, but {} has {}; the buffers are {}", columns,
                         target.name, target.tensor_columns, join(parts))
      .hint("use smaller tiles");
}

}  // namespace

Launch place_in_tensor_memory(Launch launch, const Context& context) {
  BufferSet asking = buffers_in(launch.body);
  std::erase_if(asking, [](const Buffer& buffer) { return !buffer->asks_for_tensor_memory; });
  const auto signals = [](const Stmt& stmt) { return stmt.is<Arrive>() && stmt.as<Arrive>()->after_products; };
  if (asking.empty() && !any_of(launch.body, signals)) return launch;

  const TensorObstacles obstacles(launch, context);
  walk(launch.body, [&](const Stmt& stmt) { check_needs(stmt, obstacles); });
  BufferMap moved;
  for (const Buffer& buffer : asking) {
    if (obstacles.allow(buffer)) {
      moved[buffer] = changed(buffer, [](BufferNode& node) { node.scope = Scope::Tensor; });
    } else {
      context.report.conversions.push_back(
          {buffer->where, buffer->name, "kept in shared memory", obstacles.found.at(buffer), storage_bytes(buffer)});
    }
  }
  launch.body = replace_buffers(launch.body, moved);
  check_room(launch, context.target);
  if (any_of(launch.body, is_paired)) launch.body = in_pairs(launch);

  const auto sums_in = [&](bool tensor_memory) {
    return any_of(launch.body, [&](const Stmt& stmt) {
      return stmt.is<Gemm>() && (stmt.as<Gemm>()->c.buffer->scope == Scope::Tensor) == tensor_memory;
    });
  };
  const bool any_runs_on = sums_in(true);
  const bool any_is_shared_out = sums_in(false);
  TensorCopier copier(launch, context);
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    if (const auto* gemm = stmt.as<Gemm>()) {
      if (gemm->c.buffer->scope != Scope::Tensor) return stmt.with(&Gemm::signalled, false);
      return stmt.with(&Gemm::unit, tensor_unit_for(*gemm, context.target));
    }
    if (!signals(stmt)) return copier.spell(stmt, site.team);
    // One thread arrives for the team, so the others must have finished their shares of any GEMM.
    const Stmt plain = when(equal(launch.thread, site.team.first), stmt.with(&Arrive::after_products, false));
    const bool by_unit = any_runs_on && site.team.are_whole(context.target.warp_size);
    if (is_paired(stmt) && !by_unit)
      throw UnsupportedError(stmt.where(),
                             "arrive_2cta is for whole warps, in a kernel with products in tensor memory");
    return block({any_is_shared_out ? Stmt(Barrier{}, stmt.where()) : Stmt(), by_unit ? stmt : plain});
  });
  launch.body = replace_buffers(launch.body, copier.laid_out);
  return launch;
}

}  // namespace tegula
