// Gives each block-scaled GEMM a unit that takes its factors, or else multiplies them in, a slice of K at a time:
//
//   gemm(a, b, c, sa, sb)   =>   for k: { x = a[:, k] * sa; y = b[:, k] * sb; gemm(x, y, c) }
//
// Sixteen bits hold each such product exactly, if the factor is a Float8E4M3. A power of two can take it out of range,
// so only half of its exponent goes into the operand, and the rest multiplies the slice's product.
//
// Runs before `pack_nibbles`, which must know how 4-bit tiles are read.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/loops.h"
#include "passes/normalise/normalise.h"
#include "passes/shared/scaled_operands.h"

namespace tegula {
namespace {

DType operand_type(const Region& operand) { return root(operand.buffer)->narrowed.value_or(operand.buffer->type); }

/// The types of the operands as `unit` would get them. A float4 that meets a float8 becomes one, which is exact.
MatrixUnit::Types types_for(const MatrixUnit& unit, const Gemm& gemm) {
  const auto as_taken = [&](DType type) {
    return bits_of(type) < bits_of(unit.types.front().a) ? DType::Float8E4M3 : type;
  };
  return {as_taken(operand_type(gemm.a)), as_taken(operand_type(gemm.b)), gemm.c.buffer->type};
}

/// Empty if the unit can take the GEMM, whose types it has.
std::string scaling_obstacle(const MatrixUnit& unit, const Gemm& gemm, const Site& site) {
  const int run = unit.scaling.value().run;
  for (const Gemm::Scales& scales : gemm.scales) {
    if (scales.run % run != 0) return text("the unit's factors each cover {} elements", run);
    if (!site.facts.divisible(scales.start, run)) return text("k_start may be no multiple of {}", run);
  }
  if (gemm.m() % unit.m != 0 || gemm.n() % unit.n != 0 || gemm.k() % unit.k != 0)
    return text("{}x{}x{} is no multiple of {}x{}x{}", gemm.m(), gemm.n(), gemm.k(), unit.m, unit.n, unit.k);
  if (site.team.first % unit.threads != 0 || site.team.count < unit.threads)
    return text("the unit needs {} threads", unit.threads);
  return "";
}

Stmt on_scaling_unit(Gemm gemm, const MatrixUnit& unit, const SourceLocation& where) {
  const MatrixUnit::Types types = types_for(unit, gemm);
  Stmts steps;
  if (types.a != operand_type(gemm.a)) steps.push_back(stage_along_k(gemm, Role::A, types.a, where));
  if (types.b != operand_type(gemm.b)) steps.push_back(stage_along_k(gemm, Role::B, types.b, where));
  gemm.unit = &unit;
  steps.emplace_back(std::move(gemm), where);
  return block(steps);
}

bool are_powers_of_two(const Gemm::Scales& scales) { return scales.type == DType::Float8E8M0; }

struct SplitScale {
  Expr of_operand, of_product;
};

/// Two Float32 whose product is the factor for element `k` of a line. That of two `of_product` is finite.
SplitScale split_scale(const Gemm::Scales& scales, const Expr& line, const Expr& k) {
  if (!are_powers_of_two(scales)) return {scale_at(scales, line, k), real(1)};
  constexpr int kBias = 127, kNaN = 255, kMantissaBits = 23;
  const auto power = [](const Expr& biased) { return reinterpret(DType::Float32, biased * (1 << kMantissaBits)); };
  const Expr code = cast(DType::Int32, scale_code(scales, line, k));
  const Expr half = (code + kBias) / 2;
  return {power(code + kBias - half), select(equal(code, kNaN), real(NAN), power(half))};
}

/// How K is cut. If powers of two scale it, no slice crosses the end of a run, so the first and last may be short.
struct Slices {
  int64_t depth, count;
  Expr first;  ///< Where the first would start if it were whole.
  bool are_whole;
};

Slices slices_of(const Gemm& gemm, const Facts& facts) {
  constexpr int64_t kDepth = 32;
  if (std::ranges::none_of(gemm.scales, are_powers_of_two)) {
    const int64_t depth = gemm.k() % kDepth == 0 ? kDepth : gemm.k();
    return {depth, gemm.k() / depth, 0, true};
  }
  const int64_t depth = std::gcd(kDepth, std::gcd(gemm.scales[0].run, gemm.scales[1].run));
  const int64_t count = (gemm.k() + depth - 1) / depth;
  const Expr& start = gemm.scales[0].start;
  if (facts.divisible(start, depth)) return {depth, count, 0, gemm.k() % depth == 0};
  return {depth, count + 1, 0 - cast(DType::Int32, start % depth), false};
}

/// Replaces `gemm`, which is for the slice at `k`, with one into a new tile and a loop that scales that and adds it.
Stmt with_scaled_product(Gemm gemm, const std::vector<Gemm::Scales>& scales, const Expr& k,
                         const SourceLocation& where) {
  const Region c = gemm.c;
  const Shape shape{gemm.m(), gemm.n()};
  Stmts steps{
      when(gemm.clear, parallel(
                           shape, [&](const Exprs& at) { return assign(c.at(at[0], at[1]), real(0), where); }, where))};
  std::vector<Buffer> factors;
  for (const size_t side : {0, 1}) {
    const Shape lines{shape[side]};
    factors.push_back(
        make_buffer(scales[side].codes.buffer->name + "_rest", DType::Float32, Scope::Shared, lines, where));
    const auto each = [&](const Exprs& at) {
      return assign({factors[side], at}, split_scale(scales[side], at[0], k).of_product, where);
    };
    steps.push_back(parallel(lines, each, where));
  }
  const Buffer product = make_buffer(c.buffer->name + "_slice", DType::Float32, Scope::Fragment, shape, where);
  gemm.c = Region::whole(product);
  gemm.clear = boolean(true);
  steps.emplace_back(std::move(gemm), where);
  const auto each = [&](const Exprs& at) {
    const Expr factor = load({factors[0], {at[0]}}) * load({factors[1], {at[1]}});
    return assign(c.at(at[0], at[1]), load(c.at(at[0], at[1])) + load({product, at}) * factor, where);
  };
  steps.push_back(parallel(shape, each, where));
  return block(steps);
}

Stmt multiplied_out(Gemm gemm, const Facts& facts, const SourceLocation& where) {
  const Slices slices = slices_of(gemm, facts);
  // Every matrix unit has float16, but only float4 times float8 stays within its range.
  const auto is_small = [&](const Region& operand, const Gemm::Scales& scales) {
    return operand_type(operand) == DType::Float4E2M1 && scales.type == DType::Float8E4M3;
  };
  const DType type =
      is_small(gemm.a, gemm.scales[0]) && is_small(gemm.b, gemm.scales[1]) ? DType::Float16 : DType::BFloat16;

  Stmts steps;
  for (Region* operand : {&gemm.a, &gemm.b}) {
    if (operand->buffer->scope == Scope::Fragment) steps.push_back(stage(*operand, Scope::Shared, where));
  }
  steps.push_back(repeat("k", slices.count, [&](const Expr& slice) {
    const Expr first = slices.first + slice * slices.depth;
    Stmts parts;
    const auto scaled_tile = [&](Role role, const Gemm::Scales& scales) {
      const OperandView view(gemm, role);
      const Shape shape = view.k_major ? Shape{view.outer, slices.depth} : Shape{slices.depth, view.outer};
      const Buffer tile = make_buffer(view.region.buffer->name + "_scaled", type, Scope::Shared, shape, where);
      const auto each = [&](const Exprs& at) {
        const Expr line = at[view.k_major ? 0 : 1];
        const Expr k = first + at[view.k_major ? 1 : 0];
        const Expr value = cast(DType::Float32, load(view.at(line, k))) * split_scale(scales, line, k).of_operand;
        return assign({tile, at}, slices.are_whole ? value : select(both(k >= 0, k < gemm.k()), value, real(0)), where);
      };
      parts.push_back(parallel(shape, each, where));
      return Region::whole(tile);
    };
    Gemm plain = gemm;
    plain.a = scaled_tile(Role::A, gemm.scales[0]);
    plain.b = scaled_tile(Role::B, gemm.scales[1]);
    plain.scales.clear();
    plain.clear = both(gemm.clear, equal(slice, 0));
    const Expr inside = slices.are_whole ? first : minimum(maximum(first, 0), gemm.k() - 1);
    parts.push_back(std::ranges::any_of(gemm.scales, are_powers_of_two)
                        ? with_scaled_product(std::move(plain), gemm.scales, inside, where)
                        : Stmt(std::move(plain), where));
    return block(parts);
  }));
  return block(steps);
}

Stmt fit_scaled_gemm(const Gemm& gemm, const SourceLocation& where, const Site& site, const Context& context) {
  std::string obstacle =
      context.target.scaled_units.empty() ? "the target has no unit that scales" : "no unit scales these types";
  const MatrixUnit* best = nullptr;
  for (const MatrixUnit* unit : context.target.scaled_units) {
    const auto has_type = [&](const Gemm::Scales& scales) { return scales.type == unit->scaling.value().type; };
    if (!accepts(*unit, types_for(*unit, gemm)) || !std::ranges::all_of(gemm.scales, has_type)) continue;
    obstacle = scaling_obstacle(*unit, gemm, site);
    if (obstacle.empty() && (!best || unit->k > best->k)) best = unit;
  }
  if (best) return on_scaling_unit(gemm, *best, where);
  context.report.schedule.push_back(
      {where, text("{}, {}", gemm.a.buffer->name, gemm.b.buffer->name), "multiplied by their scales", obstacle});
  return multiplied_out(gemm, site.facts, where);
}

bool is_scaled_gemm(const Stmt& stmt) {
  return stmt.is<Gemm>() && !stmt.as<Gemm>()->scales.empty() && !stmt.as<Gemm>()->signalled;
}

}  // namespace

Launch fit_scales(Launch launch, const Context& context) {
  if (!any_of(launch.body, is_scaled_gemm)) return launch;
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    if (!is_scaled_gemm(stmt)) return stmt;
    Gemm gemm = *stmt.as<Gemm>();
    Stmts steps;
    for (Gemm::Scales& scales : gemm.scales) {
      if (scales.codes.buffer->scope == Scope::Fragment)
        steps.push_back(stage(scales.codes, Scope::Shared, stmt.where()));
    }
    steps.push_back(fit_scaled_gemm(gemm, stmt.where(), site, context));
    return block(steps);
  });
  return launch;
}

}  // namespace tegula
