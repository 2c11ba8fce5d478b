#pragma once

#include "ir/program.h"
#include "support/artifact.h"
#include "target/target.h"

namespace tegula {

/// The narrowest atomic of Metal and Vulkan.
constexpr int kWordBits = 32;

/// All of a lowered program's artifact that does not depend on the dialect. An emitter adds `source`, and each
/// launch's `entry` and `tensor_maps`.
Artifact plan_artifact(const Program& program, const Target& target);

bool starts_early(const Launch& launch);

/// What earlier launches may still be writing when one starts. It is told of a program's launches in order.
class RunningWrites {
 public:
  void start(const Launch& launch);
  bool may_change(const Buffer& tensor) const { return anything_ || tensors_.contains(tensor); }
  /// Counts the launch that was started last among the earlier ones.
  void add(const Launch& launch, const Program& program);

 private:
  bool anything_ = true;  ///< Nothing is known of the work before a program's first launch.
  BufferSet tensors_;
};

/// An integer expression of `program`'s symbols and scalar parameters, for the runtime to evaluate.
Formula formula_of(const Expr& expr, const Program& program, const SourceLocation& where = {});

/// What every entry point takes before its tensor maps: the parameters, the size symbols, then the workspaces.
std::vector<Parameter> entry_arguments(const Program& program);

}  // namespace tegula
