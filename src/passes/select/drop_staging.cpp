// Drops a shared tile that only carries a fragment to global memory, where `stage_stores` can do that job in small
// pieces and without a barrier, or where the target works on global memory directly.
//
//   copy(c, staged); copy(staged, C[...])   =>   copy(c, C[...])
#include "analysis/liveness.h"
#include "ir/visit.h"
#include "passes/select/select.h"
#include "passes/shared/bulk_copies.h"

namespace tegula {
namespace {

bool is_detour(const Stmt& first, const Stmt& second, const Liveness& liveness, const Facts& facts,
               const Context& context) {
  const auto* in = first.as<Copy>();
  const auto* out = second.as<Copy>();
  if (!in || !out || in->layout || out->layout || !out->allow_bulk) return false;
  const Buffer& staged = in->to.buffer;
  if (staged->scope != Scope::Shared || overwritten_by(first) != staged || out->from.buffer != staged) return false;
  // Only an accumulator is sure to have a layout from which the store can be staged again.
  const Buffer& fragment = in->from.buffer;
  if (fragment->scope != Scope::Fragment || !fragment->layout || out->to.buffer->scope != Scope::Global) return false;
  if (!out->from.is_whole() || (staged->type != fragment->type && staged->type != out->to.buffer->type)) return false;
  const bool has_way = context.target.global_operands || bulk_obstacle(out->to, true, facts, context).empty();
  return has_way && !liveness.is_live_after(second, staged);
}

Stmt drop(const Stmt& stmt, const Facts& facts, const Liveness& liveness, const Context& context) {
  Stmts kept = statements_of(stmt);
  Facts known = facts;
  for (size_t index = 0; index < kept.size(); ++index) {
    const Stmt current = kept[index];
    if (index + 1 < kept.size() && is_detour(current, kept[index + 1], liveness, known, context)) {
      kept[index + 1] = kept[index + 1].with(&Copy::from, current.as<Copy>()->from);
      kept[index] = {};
    } else if (!current.is<Parallel>()) {
      kept[index] = map_children(current, known, [&](const Stmt& inner, const Facts& inside) {
        return drop(inner, inside, liveness, context);
      });
    }
    known = known.after(current);
  }
  return block(kept);
}

}  // namespace

Launch drop_staging(Launch launch, const Context& context) {
  if (context.target.has(CopyInstruction::Bulk) || context.target.global_operands)
    launch.body = drop(launch.body, context.facts(launch), Liveness(launch.body), context);
  return launch;
}

}  // namespace tegula
