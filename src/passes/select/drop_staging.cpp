// Drops a shared tile that only carries a fragment to or from global memory.
//
//   copy(c, staged); copy(staged, C[...])   =>   copy(c, C[...])
//   copy(A[...], staged); copy(staged, a)   =>   copy(A[...], a)
//   copy(c, staged); add(C[...], staged)    =>   add(C[...], c)
//
// An accumulator loses its tile where `stage_stores` can do that job in small pieces and without a barrier, or where
// the target works on global memory directly. In a launch with no GEMM, any fragment can take a layout that coalesces.
#include "analysis/liveness.h"
#include "ir/loops.h"
#include "ir/traits.h"
#include "ir/visit.h"
#include "passes/select/select.h"
#include "passes/shared/bulk_copies.h"
#include "passes/shared/unordered_stores.h"

namespace tegula {
namespace {

class Dropper {
 public:
  Dropper(const Launch& launch, const Context& context)
      : launch_(launch),
        context_(context),
        liveness_(launch.body),
        // Liveness follows program order, which teams that signal each other do not keep.
        layouts_are_free_(!contains<Gemm, MatrixMultiply>(launch.body) && !any_of(launch.body, waits_for_others)) {}

  Stmt drop(const Stmt& stmt, Facts facts, bool is_pipelined) const {
    Stmts kept = statements_of(stmt);
    for (size_t index = 0; index < kept.size(); ++index) {
      const Stmt current = kept[index];
      if (index + 1 < kept.size() && is_detour(current, kept[index + 1], facts, is_pipelined)) {
        const Copy &in = *current.as<Copy>(), &out = *kept[index + 1].as<Copy>();
        const bool loads = in.from.buffer->scope == Scope::Global;
        kept[index + 1] = loads ? current.with(&Copy::to, out.to) : kept[index + 1].with(&Copy::from, in.from);
        kept[index++] = {};
      } else if (const Stmt sum = index + 1 < kept.size() ? direct_sum(current, kept[index + 1], facts) : Stmt()) {
        kept[index] = {};
        kept[++index] = sum;
      } else if (!current.is<Parallel>()) {
        const bool has_stages = is_pipelined || (current.is<For>() && current.as<For>()->stages > 1);
        kept[index] = map_children(
            current, facts, [&](const Stmt& inner, const Facts& inside) { return drop(inner, inside, has_stages); });
      }
      facts = facts.after(current);
    }
    return block(kept);
  }

 private:
  bool is_detour(const Stmt& first, const Stmt& second, const Facts& facts, bool is_pipelined) const {
    const auto* in = first.as<Copy>();
    const auto* out = second.as<Copy>();
    if (!in || !out || in->layout || out->layout) return false;
    const Buffer &source = in->from.buffer, &staged = in->to.buffer, &goal = out->to.buffer;
    if (staged->scope != Scope::Shared || overwritten_by(first) != staged || out->from.buffer != staged) return false;
    if (!out->from.is_whole() || (staged->type != source->type && staged->type != goal->type)) return false;
    return has_other_way(*in, *out, facts, is_pipelined) && !liveness_.is_live_after(second, staged);
  }

  /// The second statement, if it adds to a tensor the tile that the first fills from an accumulator, made to add that.
  Stmt direct_sum(const Stmt& first, const Stmt& second, const Facts& facts) const {
    const auto* in = first.as<Copy>();
    const auto* loop = second.as<Parallel>();
    if (!in || !loop || in->layout || loop->layout || loop->axes.size() != 2 || !is_plain_sum(loop->body)) return {};
    const Buffer &source = in->from.buffer, &staged = in->to.buffer;
    if (source->scope != Scope::Fragment || !source->layout || source->type != staged->type) return {};
    if (staged->scope != Scope::Shared || overwritten_by(first) != staged) return {};
    const Atomic& sum = *loop->body.as<Atomic>();
    const Exprs point(loop->axes.begin(), loop->axes.end());
    if (constant_extents(*loop) != in->to.squeezed() || !same(sum.value, load(in->to.at(point)))) return {};
    const auto region = sum.at.buffer->scope == Scope::Global && context_.target.has(CopyInstruction::Bulk)
                            ? stored_region(*loop, sum.at, facts, launch_)
                            : std::nullopt;
    if (!region || !bulk_obstacle(*region, true, facts, context_).empty() || liveness_.is_live_after(second, staged) ||
        !is_only_added_to(root(sum.at.buffer), launch_.body)) {
      return {};
    }
    return second.with(&Parallel::body, loop->body.with(&Atomic::value, load(in->from.at(point))));
  }

  bool has_other_way(const Copy& in, const Copy& out, const Facts& facts, bool is_pipelined) const {
    const Buffer &source = in.from.buffer, &goal = out.to.buffer;
    if (source->scope == Scope::Global && goal->scope == Scope::Fragment) {
      // Only a tile lets a load run ahead, and only if it converts nothing.
      return layouts_are_free_ && !goal->layout && !(is_pipelined && in.to.buffer->type == source->type);
    }
    if (source->scope != Scope::Fragment || goal->scope != Scope::Global) return false;
    if (!source->layout) return layouts_are_free_;
    const Target& target = context_.target;
    return out.allow_bulk && (target.global_operands || (target.has(CopyInstruction::Bulk) &&
                                                         bulk_obstacle(out.to, true, facts, context_).empty()));
  }

  const Launch& launch_;
  const Context& context_;
  Liveness liveness_;
  bool layouts_are_free_;
};

}  // namespace

Launch drop_staging(Launch launch, const Context& context) {
  launch.body = Dropper(launch, context).drop(launch.body, context.facts(launch), false);
  return launch;
}

}  // namespace tegula
