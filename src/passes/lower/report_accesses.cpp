// Lists the loads and stores of tensors in the report: how wide each is, and how well the lanes of a warp coalesce.
// Runs once every access is an instruction with an offset, so that it describes the code and not a plan for it.
#include <algorithm>

#include "ir/visit.h"
#include "passes/cost/traffic.h"
#include "passes/lower/lower.h"
#include "passes/lower/tensor_accesses.h"

namespace tegula {
namespace {

class AccessList {
 public:
  AccessList(const Launch& launch, const Context& context)
      : launch_(launch), warp_size_(context.target.warp_size), sampler_(launch, context) {}

  void note(const TensorAccess& access) {
    using Kind = TensorAccess::Kind;
    if (access.kind == Kind::Bulk) return;  // The report lists those among the copies.
    const char* verb = access.kind == Kind::Load ? "load" : access.kind == Kind::Store ? "store" : "update";
    add(verb, access.element, access.count, access.times, access.where);
  }

  void write(Report& report) const {
    for (const Found& found : found_) {
      const int64_t fewest = ceil_divide(found.used, kSectorBytes);
      const std::string choice = text("{} bytes for each thread", found.bytes);
      const std::string reason = text("a warp touches {} sectors for {} bytes", found.sectors, found.used);
      report.accesses.push_back({found.where, found.subject, choice, reason});
      // An odd start costs one more sector.
      if (found.sectors > 2 * fewest)
        report.skipped.push_back({found.where, found.subject, "not coalesced", reason, found.moved});
    }
  }

 private:
  struct Found {
    SourceLocation where;
    std::string subject;
    int64_t bytes, sectors, used, moved;
  };

  void add(const char* verb, const Element& access, int64_t count, int64_t times, const SourceLocation& where) {
    const std::string subject = text("{} {}", verb, access.buffer->name);
    const int64_t size = bytes_of(access.buffer->type);
    // A line's widest access stands for it. The narrower ones serve the edges.
    const auto [known, is_new] = positions_.try_emplace({where.full(), subject}, found_.size());
    if (!is_new && found_[known->second].bytes >= count * size) return;
    const Expr offset = substitute(sampler_.typical(access.indices[0], {launch_.lane, launch_.thread, launch_.warp}),
                                   {{launch_.thread, launch_.lane}, {launch_.warp, 0}});
    auto addresses = evaluate(offset, all_points({launch_.lane}, {warp_size_}), warp_size_).value_or(Shape{0});
    for (int64_t& address : addresses) address *= size;
    const int64_t sectors = sectors_touched(addresses, count * size);
    const int64_t used = std::ssize(std::set(addresses.begin(), addresses.end())) * count * size;
    const int64_t moved = sectors * kSectorBytes * times * ceil_divide(launch_.threads, warp_size_);
    (is_new ? found_.emplace_back() : found_[known->second]) = {where, subject, count * size, sectors, used, moved};
  }

  const Launch& launch_;
  int warp_size_;
  Sampler sampler_;
  std::vector<Found> found_;
  std::map<std::pair<std::string, std::string>, size_t> positions_;
};

}  // namespace

Launch report_accesses(Launch launch, const Context& context) {
  AccessList list(launch, context);
  for (const TensorAccess& access : tensor_accesses(launch.body)) list.note(access);
  list.write(context.report);
  return launch;
}

}  // namespace tegula
