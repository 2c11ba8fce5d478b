// Records what a variant takes for granted about its arguments, so that the passes can prove vector and bulk copies
// legal and keep offsets in 32 bits, and the emitters can call the parameters distinct. The runtime checks these at
// each call.
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/spans.h"
#include "ir/print.h"
#include "passes/normalise/normalise.h"
#include "passes/normalise/widen_quotients.h"
#include "passes/shared/row_loops.h"
#include "support/artifact.h"

namespace tegula {
namespace {

/// The tensors that tiles are moved from or to. A table of scalars gains nothing by being aligned.
BufferSet tiled_tensors(const Program& program) {
  BufferSet tiled;
  for (const Launch& launch : program.launches) {
    walk(launch.body, [&](const Stmt& stmt) {
      const auto* serial = stmt.as<For>();
      const auto* loop = stmt.as<Parallel>();
      Exprs axes = loop ? Exprs(loop->axes.begin(), loop->axes.end()) : Exprs();
      if (serial && (serial->kind == For::Kind::Vectorized || runs_along_rows(stmt))) axes.push_back(serial->variable);
      if (axes.empty() && !stmt.is<Copy, BulkCopy, Fill, Gemm, MatrixLoad, MatrixStore>()) return;
      walk(stmt, [&](const Stmt& inner) {
        for (const Access& access : own_accesses(inner)) {
          bool sweeps = volume(access.extents) > 1 || inner.is<MatrixLoad, MatrixStore>();
          for (const Expr& axis : axes) sweeps |= !access.starts.empty() && uses(access.starts.back(), axis);
          if (sweeps) tiled.insert(root(access.buffer));
        }
      });
    });
  }
  return tiled;
}

/// The narrowest access that an asynchronous copy makes.
constexpr int64_t kWordBytes = 4;

/// One assumption of the usual variant. With no `range.value`, it is that the tensor's address is aligned.
struct Premise {
  Buffer tensor;  ///< Null if it is about a `dividend`.
  Assumption range;
  std::string otherwise;  ///< What is true of that in a call that breaks it.
  bool is_of_span = false;
  Expr dividend;
};

void add_shape_premises(const Buffer& tensor, std::vector<Premise>& premises) {
  for (const Expr& extent : tensor->shape) {
    if (extent.constant()) continue;
    premises.push_back({tensor, {.value = extent, .least = 1}, text("is empty, with {} = 0", to_string(extent))});
    premises.push_back({tensor, {.value = extent, .most = kSmallSpan}, text("has {} over 2^30", to_string(extent))});
  }
  if (tensor->shape.size() < 2) return;
  Exprs pitches = tensor->strides.empty() ? Exprs{tensor->shape.back()} : tensor->strides;
  if (!tensor->strides.empty()) {
    if (!pitches.back().constant())
      premises.push_back({tensor, {.value = pitches.back(), .least = 1, .most = 1}, "has a last stride other than 1"});
    pitches.pop_back();
  }
  for (const Expr& pitch : pitches) {
    for (const int64_t bytes : {kVectorBytes, kWordBytes}) {
      const int64_t run = bytes * 8 / bits_of(tensor->type);
      if (pitch.constant() || run < 2) continue;
      premises.push_back({tensor,
                          {.value = pitch, .multiple_of = run},
                          text("has a stride, {}, that is no multiple of {} bytes", to_string(pitch), bytes)});
    }
  }
}

/// In the order that `Variant::waived` counts.
std::vector<Premise> premises_of(const Program& program, const Target& target) {
  const BufferSet tiled = target.copies.empty() ? BufferSet() : tiled_tensors(program);
  std::vector<Premise> premises;
  std::vector<Buffer> tensors;
  for (const Parameter& parameter : program.parameters) {
    if (!parameter.tensor) continue;
    tensors.push_back(parameter.tensor);
    if (tiled.contains(parameter.tensor))
      premises.push_back({parameter.tensor, {}, text("starts at no multiple of {} bytes", kVectorBytes)});
  }
  tensors.insert(tensors.end(), program.workspaces.begin(), program.workspaces.end());
  for (const Buffer& tensor : tensors) {
    if (tiled.contains(tensor)) add_shape_premises(tensor, premises);
    if (const Expr span = span_of(tensor); !span.constant())
      premises.push_back({tensor, {span, INT64_MIN, kSmallSpan}, "spans over 2^30 elements", true});
  }
  for (const Launch& launch : program.launches) {
    for (const auto& [step, reach] : large_quotients(program, launch)) {
      if (!reach || reach.constant()) continue;
      premises.push_back({{}, {reach, 0, INT32_MAX}, "may need 64 bits in an index", true, step->operands[0]});
    }
  }
  // Tensors that share a size share the premises about it, and each call checks those once.
  std::vector<Premise> distinct;
  for (const Premise& premise : premises) {
    const auto repeats = [&, &range = premise.range](const Premise& other) {
      return other.range.value && same(other.range.value, range.value) && other.range.least == range.least &&
             other.range.most == range.most && other.range.multiple_of == range.multiple_of;
    };
    if (!premise.range.value || std::ranges::none_of(distinct, repeats)) distinct.push_back(premise);
  }
  return distinct;
}

bool may_get_twins(const Program& program, const Clashes& clashes) {
  const auto has_twin = [&](const Buffer& written) {
    return written->scope == Scope::Global && !passed_alike(written, program, clashes).empty();
  };
  return std::ranges::any_of(program.launches, [&](const Launch& launch) {
    return std::ranges::any_of(effects_of(launch.body).writes, has_twin);
  });
}

}  // namespace

Program assume_alignment(Program program, const Clashes& clashes, const Target& target, const Variant& variant,
                         Report& report) {
  BufferSet aligned;
  int number = 0;
  for (const Premise& premise : premises_of(program, target)) {
    const bool is_waived = std::ranges::binary_search(variant.waived, number++);
    const std::string subject = premise.tensor ? premise.tensor->name : to_string(premise.dividend);
    if (is_waived && std::ranges::count(report.call, subject, &Report::Entry::subject) == 0)
      report.call.push_back({{}, subject, premise.otherwise});
    if (is_waived || variant.trust > (premise.is_of_span ? Variant::Trust::Small : Variant::Trust::Usual)) continue;
    if (premise.range.value) {
      program.assumptions.push_back(premise.range);
    } else {
      aligned.insert(premise.tensor);
    }
  }
  if (!target.blocks_are_tasks && may_get_twins(program, clashes)) {
    const bool is_waived = std::ranges::binary_search(variant.waived, number);
    if (is_waived) report.call.push_back({{}, "one tensor", "is passed twice"});
    program.twins =
        is_waived || variant.trust != Variant::Trust::Usual ? Program::Twins::Here : Program::Twins::NotHere;
  }
  if (variant.trust != Variant::Trust::Usual) report.call.push_back({{}, "any tensor", "may be misaligned or empty"});

  BufferMap replacements;
  const auto describe = [&](const Buffer& tensor, int alignment) {
    replacements[tensor] = changed(tensor, [&](BufferNode& node) {
      node.alignment = alignment;
      node.small = !target.blocks_are_tasks && !may_be_huge(tensor, program);
    });
  };
  for (const Parameter& parameter : program.parameters) {
    if (parameter.tensor) describe(parameter.tensor, aligned.contains(parameter.tensor) ? int{kVectorBytes} : 1);
  }
  for (const Buffer& workspace : program.workspaces) describe(workspace, Artifact::kWorkspaceAlignment);
  return replace_buffers(std::move(program), replacements);
}

}  // namespace tegula
