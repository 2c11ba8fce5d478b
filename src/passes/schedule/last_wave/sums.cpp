#include "passes/schedule/last_wave/sums.h"

#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "ir/traits.h"
#include "target/target.h"

namespace tegula::last_wave {
namespace {

bool is_main_loop(const Stmt& stmt) { return is_pipelined(stmt) && contains<Gemm>(stmt); }

/// A GEMM of `loop` that adds to `buffer`, if after the first step nothing else happens to that there.
std::optional<Gemm> only_added_to(const Buffer& buffer, const For& loop) {
  const Facts later = Facts().assuming(loop.variable > 0);
  std::optional<Gemm> found;
  const bool has_other_use = any_of(loop.body, [&](const Stmt& stmt) {
    const auto* gemm = stmt.as<Gemm>();
    if (gemm && gemm->c.buffer == buffer && gemm->c.is_whole() && later.prove(negation(gemm->clear))) {
      found = *gemm;
      return gemm->user_waits || gemm->unit->opaque || root(gemm->a.buffer) == buffer || root(gemm->b.buffer) == buffer;
    }
    return std::ranges::any_of(own_accesses(stmt), [&](const Access& access) { return root(access.buffer) == buffer; });
  });
  return has_other_use || buffer->scope != Scope::Fragment ? std::nullopt : found;
}

}  // namespace

std::optional<Sums> find_sums(const Launch& launch, const Facts& facts) {
  const Stmts body = statements_of(launch.body);
  const auto main = std::ranges::find_if(body, is_main_loop);
  if (main == body.end() || std::ranges::count_if(body, is_main_loop) > 1) return std::nullopt;
  const For& loop = *main->as<For>();
  const Stmt repeated = block(Stmts(body.begin(), main + 1));
  const auto steps = facts.simplify(loop.extent).constant();
  const auto is_global = [](const Buffer& buffer) { return buffer->scope == Scope::Global; };
  if (!steps || any_of(repeated, is_observable) || jumps_out(loop.body) ||
      std::ranges::any_of(effects_of(repeated).writes, is_global)) {
    return std::nullopt;
  }

  Sums sums{loop, *steps};
  for (const Buffer& written : effects_of(loop.body).writes) {
    const auto allocates = [&](const Stmt& stmt) {
      return stmt.is<Allocate>() && stmt.as<Allocate>()->buffer == written;
    };
    if (const auto gemm = only_added_to(written, loop)) {
      sums.gemms.push_back(*gemm);
    } else if (!any_of(loop.body, allocates) &&
               (reads_old_contents(loop.body, written) || Liveness(launch.body).is_live_after(*main, written))) {
      return std::nullopt;
    }
  }
  for (auto stmt = body.begin(); stmt != main; ++stmt) {
    for (const Buffer& written : effects_of(*stmt).writes) sums.start_at_zero.erase(written);
    if (const Buffer cleared = cleared_by(*stmt)) sums.start_at_zero.insert(cleared);
  }
  return sums.gemms.empty() ? std::nullopt : std::optional(sums);
}

}  // namespace tegula::last_wave
