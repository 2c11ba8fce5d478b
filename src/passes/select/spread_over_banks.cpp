// Picks the placement under which a matrix unit's plain loads from a shared tile meet the fewest bank conflicts.
//
// The usual swizzle suits lanes that read eight neighbouring rows. Where they read every eighth row instead, as for a
// tile whose rows run along N, all of them would meet in the same banks.
//
// It runs after `place_shared`, whose choice it refines, and only where the target says how its banks serve lanes.
#include <map>
#include <numeric>

#include "analysis/address.h"
#include "ir/visit.h"
#include "passes/cost/traffic.h"
#include "passes/select/select.h"
#include "passes/shared/gemm_layouts.h"

namespace tegula {
namespace {

constexpr int kLongestShift = 3;

/// Passes of shared memory for some loads: as they are, and as they would be with no conflict.
struct BankLoad {
  int64_t passes = 0;
  int64_t least = 0;
};

/// Adds the loads of one warp for the whole of an operand, which is taken to start at the tile's corner.
void add_loads(BankLoad& total, const Gemm& gemm, Role role, const Placement& placement, const Target::Banks& banks) {
  const Buffer& tile = root(OperandView(gemm, role).region.buffer);
  const auto [rows, columns] = tile_shape(tile);
  const int size = bytes_of(tile->type);
  const Layout layout = operand_layout(gemm, role, gemm.k(), 0);
  const Digit first = layout.slot_digits().empty() ? Digit() : layout.slot_digits().front();
  const int64_t run = first.axis == kColumn && first.stride == 1 ? std::gcd(first.extent, kVectorBytes / size) : 1;
  const int64_t width = layout.shape().back();
  const bool is_reordered = run * size == kVectorBytes && !banks.wide_order.empty();
  for (int64_t slot = 0; slot < layout.slots(); slot += run) {
    std::vector<int64_t> addresses, in_a_row;
    for (int turn = 0; turn < gemm.unit->threads; turn++) {
      const int lane = is_reordered ? turn / kLanes * kLanes + banks.wide_order[turn % kLanes] : turn;
      const int64_t element = layout.table()[lane * layout.slots() + slot];
      addresses.push_back(placement.offset(element / width, element % width, rows, columns, size) * size);
      in_a_row.push_back(turn * run * size);
    }
    total.passes += bank_passes(addresses, run * size, banks.count);
    total.least += bank_passes(in_a_row, run * size, banks.count);
  }
}

/// The cheapest first. Padding takes memory, but it alone can move a row to other banks if they are wider than a line.
std::vector<Placement> candidates_for(const Buffer& tile, const Budget& budget) {
  std::vector<Placement> candidates;
  for (int shift = 0; shift <= kLongestShift; shift++)
    candidates.push_back({.swizzle_bytes = tile->placement.swizzle_bytes, .line_shift = shift});
  for (int chunks = 1; chunks <= 2 && !budget.is_short(); chunks++)
    candidates.push_back({.padding_bytes = chunks * Placement::kChunkBytes});
  return candidates;
}

std::string described(const Placement& placement) {
  if (placement.swizzle_bytes == 0) return text("rows padded by {} bytes", placement.padding_bytes);
  return text("swizzled over {} bytes, in steps of {} row{}", placement.swizzle_bytes, placement.rows_alike(),
              placement.rows_alike() == 1 ? "" : "s");
}

}  // namespace

Launch spread_over_banks(Launch launch, const Context& context) {
  if (!context.target.banks) return launch;
  const Target::Banks& banks = *context.target.banks;
  std::map<Buffer, std::vector<std::pair<const Gemm*, Role>>, BufferOrder> readers;
  walk(launch.body, [&](const Stmt& stmt) {
    const auto* gemm = stmt.as<Gemm>();
    for (const Role role : {Role::A, Role::B}) {
      if (gemm == nullptr || gemm->unit->opaque || reads_in_place(*gemm, role)) continue;
      const Buffer& tile = root(OperandView(*gemm, role).region.buffer);
      if (tile->scope == Scope::Shared && tile->placement.swizzle_bytes != 0) readers[tile].emplace_back(gemm, role);
    }
  });

  BufferMap placed;
  for (const auto& [tile, uses] : readers) {
    Placement best;
    BankLoad lightest{.passes = INT64_MAX};
    for (const Placement& placement : candidates_for(tile, context.budget)) {
      BankLoad loads;
      for (const auto& [gemm, role] : uses) add_loads(loads, *gemm, role, placement, banks);
      if (loads.passes >= lightest.passes) continue;
      best = placement;
      lightest = loads;
    }
    placed[tile] = changed(tile, [&](BufferNode& node) { node.placement = best; });
    const double slowdown = static_cast<double>(lightest.passes) / static_cast<double>(lightest.least);
    context.report.schedule.push_back({tile->where, tile->name, described(best),
                                       lightest.passes == lightest.least
                                           ? "the matrix unit's loads meet no bank conflict"
                                           : text("the matrix unit's loads take {:.3g} times the passes", slowdown)});
  }
  launch.body = replace_buffers(launch.body, placed);
  return launch;
}

}  // namespace tegula
