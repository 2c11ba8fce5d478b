#include "driver/outputs.h"

#include <algorithm>

#include "analysis/effects.h"
#include "ir/print.h"
#include "ir/traits.h"

namespace tegula {
namespace {

constexpr int kFilledByBlock = 4096;

void require_results(const Program& program, const std::vector<size_t>& outputs) {
  Effects effects;
  for (const Launch& launch : program.launches) effects.add(effects_of(launch.body));
  const bool has_result = std::ranges::any_of(effects.writes, [&](const Buffer& written) {
    return written->scope == Scope::Global && std::ranges::count(program.workspaces, written) == 0;
  });
  for (const size_t index : outputs) {
    const Buffer& output = program.parameters[index].tensor;
    if (effects.writes.contains(output) || element_count(output).is(0)) continue;
    if (has_result && !effects.reads.contains(output)) continue;  // An option that is off may leave one untouched.
    throw Error(output->where ? output->where : program.where, "`{}` is allocated and returned, but `{}` {} it",
                output->name, program.name, has_result ? "only reads" : "never writes")
        .hint("store the result in it; if it is an input, take it out of out_idx");
  }
}

/// Null for an atomic that does not fold its operand into the element.
Expr neutral_value(const Atomic& atomic, DType type) {
  switch (atomic.kind) {
    case Atomic::Kind::Max: return identity(Combiner::Max, type);
    case Atomic::Kind::Min: return identity(Combiner::Min, type);
    case Atomic::Kind::BitAnd: return identity(Combiner::BitAnd, type);
    case Atomic::Kind::Load:
    case Atomic::Kind::Store: return {};
    default: return number(0, type);
  }
}

bool has_addend(const Expr& sum, const Buffer& tensor) {
  if (sum->op == Op::Load) return root(sum->buffer) == tensor;
  if (sum->op == Op::Add && has_addend(sum->operands[1], tensor)) return true;
  return (sum->op == Op::Add || sum->op == Op::Subtract || sum->op == Op::Cast) && has_addend(sum->operands[0], tensor);
}

/// Whether a statement that reads `tensor` takes it as the start of a sum, as `+=` and a copy to an accumulator do.
bool continues_sum(const Stmt& stmt, const Buffer& tensor) {
  return stmt.is<Copy>() || (stmt.is<Store>() && has_addend(stmt.as<Store>()->value, tensor));
}

/// What `tensor` must start as, if the first launch that names it has an atomic on it or, where `reads_count`, adds to
/// it before any write.
Expr start_of(const Buffer& tensor, const Program& program, bool reads_count) {
  if (bits_of(tensor->type) < 8) return {};  // Its plain stores are atomics too.
  Expr start;
  bool is_named = false;
  for (const Launch& launch : program.launches) {
    if (is_named) break;
    walk(launch.body, [&](const Stmt& stmt) {
      for (const Access& access : own_accesses(stmt)) {
        if (root(access.buffer) != tensor) continue;
        if (access.kind == Access::Kind::Read && reads_count && !is_named && continues_sum(stmt, tensor))
          start = number(0, tensor->type);
        if (const auto* atomic = stmt.as<Atomic>(); atomic && access.kind == Access::Kind::Atomic && !start) {
          start = neutral_value(*atomic, tensor->type);
        }
        is_named = true;
      }
    });
  }
  return start;
}

Launch fill_launch(const Buffer& tensor, const Expr& value, const SourceLocation& where) {
  const Var block("block"), lane("i");
  const Expr count = element_count(tensor);
  Expr position = block * kFilledByBlock + lane;
  Element element{flat_view(tensor, tensor->type, count), {position}};
  if (!tensor->strides.empty()) {
    element = {tensor, Exprs(tensor->shape.size())};
    for (size_t axis = tensor->shape.size(); axis-- > 0; position = position / tensor->shape[axis]) {
      element.indices[axis] = axis == 0 ? position : position % tensor->shape[axis];
    }
  }
  return {.where = where,
          .blocks = {block},
          .grid = {cast(DType::Int32, (count + (kFilledByBlock - 1)) / kFilledByBlock)},
          .body = {Parallel{{lane}, {kFilledByBlock}, {Store{element, value}, where}}, where}};
}

}  // namespace

std::vector<size_t> find_outputs(const Program& program, const std::vector<int64_t>& out_idx) {
  const auto count = static_cast<int64_t>(program.parameters.size());
  std::vector<size_t> outputs;
  for (const int64_t given : out_idx) {
    if (given < -count || given >= count) {
      throw Error(program.where, "out_idx has {}, but `{}` has {} parameters", given, program.name, count);
    }
    const size_t index = floor_modulo(given, count);
    const Parameter& parameter = program.parameters[index];
    if (!parameter.tensor) {
      throw Error(program.where, "out_idx has {}, but parameter `{}` is a scalar", given, to_string(parameter.scalar));
    }
    if (std::ranges::count(outputs, index) != 0) {
      throw Error(program.where, "out_idx names parameter `{}` twice", parameter.tensor->name);
    }
    outputs.push_back(index);
  }
  require_results(program, outputs);
  return outputs;
}

Program start_accumulators(Program program, const std::vector<size_t>& outputs) {
  std::vector<Launch> fills;
  const auto start = [&](const Buffer& tensor, bool reads_count) {
    const Expr value = start_of(tensor, program, reads_count);
    if (value) fills.push_back(fill_launch(tensor, value, tensor->where ? tensor->where : program.where));
  };
  for (const size_t index : outputs) start(program.parameters[index].tensor, /*reads_count=*/true);
  for (const Buffer& workspace : program.workspaces) start(workspace, /*reads_count=*/false);
  // A launch that may start early must still see the fills.
  if (!fills.empty() && any_of(program.launches.front().body, waits_for_last_launch)) {
    Launch& first = program.launches.front();
    first.body = block({{GridDependency{GridDependency::Kind::Wait}, first.where}, first.body});
  }
  program.launches.insert(program.launches.begin(), fills.begin(), fills.end());
  return program;
}

}  // namespace tegula
