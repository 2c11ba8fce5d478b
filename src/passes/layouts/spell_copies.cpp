// Turns every fill, and every copy that the bulk engine does not make, into a parallel loop. From here on, which
// instruction moves an element is decided access by access, in `vectorise`, whatever loop the access is in.
#include "ir/loops.h"
#include "passes/cost/trips.h"
#include "passes/layouts/layouts.h"
#include "passes/shared/bulk_copies.h"

namespace tegula {

Launch spell_copies(Launch launch, const Context& context) {
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const auto* copy = stmt.as<BulkCopy>();
    if (!copy) return stmt.is<Copy, Fill>() ? as_parallel(stmt) : stmt;
    const std::string subject = text("{} -> {}", copy->from.buffer->name, copy->to.buffer->name);
    const std::string obstacle = copy->to.buffer->in_ring ? "" : bulk_obstacle(copy->plain(), site.facts, context);
    const int64_t bytes = volume(copy->to.extents) * bytes_of(copy->to.buffer->type);
    if (obstacle.empty()) {
      context.report.copies.push_back({stmt.where(), subject, std::string(name_of(CopyInstruction::Bulk)), "", bytes});
      return stmt;
    }
    // The team makes the copy itself, and finishes before any of its threads can arrive on the user's barrier.
    context.report.skipped.push_back({stmt.where(), subject, "no bulk copy", obstacle, bytes * trips(site.loops)});
    const Stmt landed = copy->is_expected ? when(equal(launch.thread, site.team.first),
                                                 {Arrive{*copy->barrier, -bytes, false}, stmt.where()})
                                          : Stmt();
    return block({as_parallel(stmt), copy->barrier ? Stmt(Barrier{}, stmt.where()) : Stmt(), landed});
  });
  return launch;
}

}  // namespace tegula
