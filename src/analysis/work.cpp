#include "analysis/work.h"

#include "ir/visit.h"

namespace tegula {
namespace {

double constant_product(const Exprs& factors, const SourceLocation& where) {
  double product = 1;
  for (const Expr& factor : factors) {
    const auto value = factor.constant();
    if (!value) throw UnsupportedError(where, "the work here cannot be counted, since it depends on a run-time value");
    product *= static_cast<double>(*value);
  }
  return product;
}

void add_tile_work(const Stmt& stmt, Exprs repeats, TileWork& work) {
  if (const auto* gemm = stmt.as<Gemm>()) {
    work.flops += 2 * static_cast<double>(gemm->m() * gemm->n() * gemm->k()) * constant_product(repeats, stmt.where());
  } else if (const auto* copy = stmt.as<Copy>()) {
    for (const Region& side : {copy->from, copy->to}) {
      if (side.buffer->scope != Scope::Global) continue;
      const auto bits = static_cast<double>(volume(side.extents) * bits_of(side.buffer->type));
      work.global_bytes += bits / 8 * constant_product(repeats, stmt.where());
    }
  } else if (const auto* loop = stmt.as<For>()) {
    repeats.push_back(loop->extent);
  } else if (stmt.is<While>()) {
    repeats.push_back(Var("rounds"));
  }
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { add_tile_work(inner, repeats, work); }});
}

}  // namespace

TileWork count_tile_work(const Program& program) {
  TileWork work;
  for (const Launch& launch : program.launches) add_tile_work(launch.body, launch.grid, work);
  return work;
}

}  // namespace tegula
