// Makes blocks that start together read and write neighbouring memory. A grid often has its rows along x and short
// pieces of them along y, so that the blocks in flight take a few lines from each of many pages of the device's memory.
// The axis that steps along the rows then becomes the fastest. Runs while the grid still has its axes, and once each
// access is an instruction, whose bytes can be counted.
#include <algorithm>

#include "ir/traits.h"
#include "ir/visit.h"
#include "passes/cost/traffic.h"
#include "passes/lower/lower.h"
#include "passes/lower/tensor_accesses.h"

namespace tegula {
namespace {

/// In bytes. A block that takes more of a row than this uses the memory's pages well by itself.
constexpr int64_t kLongestPiece = 1024;

/// Each access gives its bytes to the axis along which the next block's same access is nearest.
class Votes {
 public:
  Votes(const Launch& launch, const Context& context)
      : launch_(launch),
        sampler_(launch, context),
        cache_bytes_(context.target.rates.cache_bytes),
        bytes_(launch.blocks.size()) {
    for (const TensorAccess& access : tensor_accesses(launch.body)) {
      const bool is_bulk = access.kind == TensorAccess::Kind::Bulk;
      vote(access.element, (is_bulk ? ceil_divide(access.count, launch.threads) : access.count) * access.times);
    }
  }

  /// The axis that has nearly all of them; else the first.
  size_t winner() const {
    const auto most = std::ranges::max_element(bytes_);
    return 4 * *most > 3 * total_ ? most - bytes_.begin() : 0;
  }

 private:
  void vote(const Element& element, int64_t count) {
    const int64_t size = bytes_of(element.buffer->type);
    // A small tensor stays in the cache whatever the order.
    if (element_count(element.buffer).constant().value_or(INT64_MAX) < cache_bytes_ / 16 / size) return;
    size_t nearest = 0;
    int64_t least = INT64_MAX;
    for (size_t axis = 0; axis < launch_.blocks.size(); ++axis) {
      const Var& index = launch_.blocks[axis];
      const auto offsets = evaluate(sampler_.typical_offset(element, {index}), all_points({index}, {2}), 2);
      const int64_t step = offsets && !launch_.grid[axis].is(1) ? std::abs((*offsets)[1] - (*offsets)[0]) : INT64_MAX;
      if (step < least) std::tie(nearest, least) = std::pair(axis, step);
    }
    if (least > kLongestPiece / size) nearest = 0;
    bytes_[nearest] += count * size;
    total_ += count * size;
  }

  const Launch& launch_;
  Sampler sampler_;
  int64_t cache_bytes_;
  std::vector<int64_t> bytes_;
  int64_t total_ = 0;
};

/// Whether blocks may count on those before them having started, as a scan that looks back does.
bool may_rely_on_order(const Stmt& stmt) {
  const auto* atomic = stmt.as<Atomic>();
  return traits_of(stmt).waits_for == Peers::OtherBlocks || stmt.is<Foreign, While>() ||
         (atomic && atomic->previous && atomic->at.buffer->scope == Scope::Global);
}

}  // namespace

Launch follow_rows(Launch launch, const Context& context) {
  if (launch.grid.size() < 2 || launch.persistent || launch.order.panel > 0 || !launch.cluster.empty() ||
      !launch.body || contains<MatrixMultiply>(launch.body) || any_of(launch.body, may_rely_on_order)) {
    return launch;
  }
  const auto axis = static_cast<ptrdiff_t>(Votes(launch, context).winner());
  if (std::all_of(launch.grid.begin(), launch.grid.begin() + axis, [](const Expr& extent) { return extent.is(1); }))
    return launch;
  context.report.schedule.push_back(
      {launch.where, launch.blocks[axis]->name, "the fastest axis of the grid", "it steps along the tensors' rows"});
  std::rotate(launch.blocks.begin(), launch.blocks.begin() + axis, launch.blocks.begin() + axis + 1);
  std::rotate(launch.grid.begin(), launch.grid.begin() + axis, launch.grid.begin() + axis + 1);
  return launch;
}

}  // namespace tegula
