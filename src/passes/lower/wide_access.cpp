#include "passes/lower/wide_access.h"

#include <algorithm>

#include "analysis/address.h"

namespace tegula {
namespace {

// A matrix is eight rows of 16 bytes, and each of 32 lanes holds 4 bytes of it.
constexpr int kMatrixRows = 8;
constexpr int kLanesInRow = 4;

bool uses_only(const Expr& expr, const Expr& variable) {
  bool only = !expr->reads_memory;
  walk(expr, [&](const Expr& node) { only = only && (node->op != Op::Variable || node.get() == variable.get()); });
  return only;
}

std::optional<WideAccess> try_vector(const Sweep& sweep, int64_t iterations, bool stores, const Facts& outside) {
  WideAccess wide{
      .instruction = CopyInstruction::Vector, .iterations = iterations, .group = Var("group"), .member = Var("member")};
  const Facts facts = outside.within(wide.group, sweep.extent / iterations).within(wide.member, iterations);
  Element element = sweep.at(wide.group * iterations + wide.member);
  for (Expr& index : element.indices) index = facts.simplify(index);
  const auto with_member = [&](int64_t member) {
    return Element{element.buffer, substitute(element.indices, {{wide.member, member}})};
  };

  wide.offset = facts.simplify(offset_of(with_member(0)));
  const Expr start = uncut_offset(with_member(0));
  wide.position = facts.simplify(uncut_offset(element) - start);
  const Interval range = facts.bounds(wide.position);
  if (!uses_only(wide.position, wide.member) || range.least != 0 || range.most >= iterations) return std::nullopt;
  const bool in_order = facts.prove(equal(wide.position, wide.member));
  wide.position = in_order ? wide.member : cast(DType::Int32, wide.position);
  wide.elements = range.most + 1;
  const int64_t bytes = wide.elements * bytes_of(element.buffer->type);
  if (!is_power_of_two(wide.elements) || wide.elements < std::min<int64_t>(iterations, 2) ||
      bytes > std::min<int64_t>(kVectorBytes, base_alignment(element.buffer)) ||
      !facts.divisible(start, wide.elements) || (stores && !in_order)) {
    return std::nullopt;
  }

  wide.inside = in_bounds(element, facts);
  if (!uses(wide.inside, wide.member)) return wide;
  // The guard differs within the vector. If only one index moves, testing the two ends is enough.
  const auto moves = [&](const Expr& index) { return uses(index, wide.member); };
  if (std::ranges::count_if(element.indices, moves) != 1) return std::nullopt;
  const auto axis = std::ranges::find_if(element.indices, moves) - element.indices.begin();
  const Element first = with_member(0);
  const Expr& length = element.buffer->shape[axis];
  if (!facts.prove(equal(element.indices[axis] - first.indices[axis], wide.position))) return std::nullopt;
  wide.all_or_none = facts.divisible(first.indices[axis], wide.elements) && facts.divisible(length, wide.elements);
  wide.inside = in_bounds(first, facts);
  if (!wide.all_or_none) wide.inside = both(wide.inside, facts.simplify(first.indices[axis] + range.most < length));
  return wide;
}

std::optional<WideAccess> try_matrices(const Sweep& sweep, const Var& lane, CopyInstruction instruction,
                                       int64_t matrices, const Facts& outside) {
  const int64_t packed = kRegisterBytes / bytes_of(sweep.element.buffer->type);
  const int64_t count = matrices * packed;
  if (sweep.extent % count != 0) return std::nullopt;
  WideAccess wide{.instruction = instruction,
                  .iterations = count,
                  .elements = count,
                  .group = Var("group"),
                  .inside = boolean(true),
                  .member = Var("member")};
  wide.position = wide.member;
  const Var row("row"), quarter("quarter"), matrix("matrix"), part("part");
  const Facts facts = outside.within(wide.group, sweep.extent / count)
                          .within(row, kMatrixRows)
                          .within(quarter, kLanesInRow)
                          .within(matrix, matrices)
                          .within(part, packed);
  const auto offset = [&](const Expr& of_lane, const Expr& of_matrix, const Expr& of_part) {
    const Substitution point{{sweep.variable, wide.group * count + of_matrix * packed + of_part}, {lane, of_lane}};
    Element element{sweep.element.buffer, substitute(sweep.element.indices, point)};
    for (Expr& index : element.indices) index = facts.simplify(index);
    return facts.simplify(offset_of(element));
  };

  // Lane 4 r + q holds the q-th register of row r; transposed, it holds element r of rows 2 q and 2 q + 1.
  const bool transposed =
      instruction == CopyInstruction::MatrixLoadTransposed || instruction == CopyInstruction::MatrixStoreTransposed;
  const Expr row_start = transposed ? offset(quarter, matrix, part) : offset(row * kLanesInRow, matrix, 0);
  const Expr column = transposed ? Expr(row) : quarter * packed + part;
  if (!facts.divisible(row_start, kLanesInRow * packed) ||
      !facts.prove(equal(offset(row * kLanesInRow + quarter, matrix, part), row_start + column))) {
    return std::nullopt;
  }
  const Expr named_row = lane % kMatrixRows;
  const Expr named_matrix = lane / kMatrixRows % matrices;
  wide.offset = transposed ? offset(named_row / 2, named_matrix, named_row % 2)
                           : offset(named_row * kLanesInRow, named_matrix, 0);
  return wide;
}

}  // namespace

Element Sweep::at(const Expr& iteration) const {
  return {element.buffer, substitute(element.indices, {{variable, iteration}})};
}

std::optional<WideAccess> as_vector(const Sweep& sweep, int64_t most, bool stores, const Facts& facts) {
  for (int64_t iterations = most; iterations > 1; iterations /= 2) {
    if (auto wide = try_vector(sweep, iterations, stores, facts)) return wide;
  }
  return std::nullopt;
}

std::optional<WideAccess> as_run(const Sweep& sweep, int64_t iterations, const Facts& facts) {
  return try_vector(sweep, iterations, /*stores=*/true, facts);
}

std::optional<WideAccess> as_matrices(const Sweep& sweep, const Var& lane, bool stores, const Facts& facts,
                                      const Target& target) {
  using enum CopyInstruction;
  const int bytes = bytes_of(sweep.element.buffer->type);
  // An index read from registers differs between lanes in a way that no test on `lane` can see.
  const auto is_private = [](const Expr& index) {
    bool found = false;
    walk(index,
         [&](const Expr& node) { found = found || (node->op == Op::Load && node->buffer->scope == Scope::Fragment); });
    return found;
  };
  if (sweep.element.buffer->scope != Scope::Shared || bytes > kRegisterBytes ||
      std::ranges::any_of(sweep.element.indices, is_private)) {
    return std::nullopt;
  }
  const CopyInstruction straight = stores ? MatrixStore : MatrixLoad;
  const CopyInstruction transposed = stores ? MatrixStoreTransposed : MatrixLoadTransposed;
  for (const int64_t matrices : {4, 2, 1}) {
    for (const CopyInstruction instruction : {straight, transposed}) {
      if (!target.has(instruction) || (instruction == transposed ? bytes != 2 : matrices == 1)) continue;
      if (auto wide = try_matrices(sweep, lane, instruction, matrices, facts)) return wide;
    }
  }
  return std::nullopt;
}

}  // namespace tegula
