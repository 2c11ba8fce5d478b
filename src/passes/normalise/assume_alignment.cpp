// Records what the aligned variant takes for granted about its arguments, so that the passes can prove vector and bulk
// copies legal and keep offsets in 32 bits. The runtime checks these at each call.
#include "analysis/effects.h"
#include "analysis/spans.h"
#include "passes/normalise/normalise.h"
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
      if (serial && serial->kind == For::Kind::Vectorized) axes.push_back(serial->variable);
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

void assume_strides(const Buffer& tensor, std::vector<Assumption>& assumptions) {
  const int64_t run = kVectorBytes * 8 / bits_of(tensor->type);
  for (const Expr& extent : tensor->shape) {
    if (!extent.constant()) assumptions.push_back({.value = extent, .least = 1, .most = kSmallSpan});
  }
  if (tensor->shape.size() < 2) return;
  Exprs pitches = tensor->strides.empty() ? Exprs{tensor->shape.back()} : tensor->strides;
  if (!tensor->strides.empty()) {
    if (!pitches.back().constant()) assumptions.push_back({.value = pitches.back(), .least = 1, .most = 1});
    pitches.pop_back();
  }
  for (const Expr& pitch : pitches) {
    if (!pitch.constant()) assumptions.push_back({.value = pitch, .multiple_of = run});
  }
}

}  // namespace

Program assume_alignment(Program program, const Target& target, Variant variant) {
  const bool assumes = variant == Variant::Aligned && !target.copies.empty();
  const BufferSet tiled = tiled_tensors(program);
  BufferMap replacements;
  const auto describe = [&](const Buffer& tensor, int alignment) {
    const Expr span = span_of(tensor);
    if (assumes && tiled.contains(tensor)) assume_strides(tensor, program.assumptions);
    if (variant != Variant::Huge && !span.constant())
      program.assumptions.push_back({.value = span, .least = INT64_MIN, .most = kSmallSpan});
    replacements[tensor] = changed(tensor, [&](BufferNode& node) {
      node.alignment = alignment;
      const int64_t most = span.constant().value_or(assumes ? kSmallSpan : INT64_MAX);
      node.small = !target.blocks_are_tasks && most <= kSmallSpan;
    });
  };
  for (const Parameter& parameter : program.parameters) {
    if (parameter.tensor)
      describe(parameter.tensor, assumes && tiled.contains(parameter.tensor) ? int{kVectorBytes} : 1);
  }
  for (const Buffer& workspace : program.workspaces) describe(workspace, Artifact::kWorkspaceAlignment);
  return replace_buffers(std::move(program), replacements);
}

}  // namespace tegula
