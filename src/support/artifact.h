#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "support/dtype.h"

namespace tegula {

/// An integer known at the call: a postfix program over the values of Artifact::symbols.
struct Formula {
  enum class Op : uint8_t { Constant, Symbol, Add, Subtract, Multiply, FloorDivide, FloorModulo, Min, Max };
  struct Step {
    Op op;
    int64_t operand = 0;  ///< The constant, or the symbol's index.
  };
  std::vector<Step> steps;

  int64_t evaluate(std::span<const int64_t> symbols) const {
    if (steps.size() != 1) return evaluate_steps(symbols);
    return steps[0].op == Op::Constant ? steps[0].operand : symbols[steps[0].operand];
  }
  int64_t evaluate_steps(std::span<const int64_t> symbols) const;
};

/// Code and the plan to launch it: all that a runtime needs.
///
/// Every entry point takes, in order: each parameter (a tensor's address, or a scalar by value), each size symbol by
/// value, each workspace's address, and then the launch's own tensor maps by value.
struct Artifact {
  static constexpr int kWorkspaceAlignment = 256;  ///< In bytes.
  static constexpr int kAssumedAlignment = 16;     ///< Of `Assumptions::aligned_parameters`.

  /// A dynamic size, or the value of an integer scalar parameter.
  struct Symbol {
    std::string name;
    DType type = DType::Int32;
    int parameter = -1;   ///< The scalar parameter that gives it; -1 for a size, which is read from the tensors.
    bool unused = false;  ///< It is only in the types of unused parameters.
  };
  struct Parameter {
    std::string name;
    DType type = DType::Float32;
    bool is_tensor = true;
    bool written = false;
    bool may_overlap = false;  ///< It may share memory with other such tensors.
    std::vector<Formula> shape;
    std::vector<Formula> strides;  ///< In elements.
    int alignment = 0;             ///< What the address must be a multiple of, if the code views it as a wider type.
    bool unused = false;           ///< The code never touches it, so a call may give none.
    std::vector<int> clashes;      ///< The parameters that must not be the same tensor as this one, which is written.
  };
  /// A TMA descriptor, encoded at each call. Axes run outermost first, and the last has stride 1.
  struct TensorMap {
    int tensor = 0;  ///< Counts parameters, then workspaces.
    int element_bytes = 0;
    std::vector<Formula> shape;
    std::vector<Formula> strides;  ///< In elements.
    std::vector<int64_t> box;
    int swizzle_bytes = 0;   ///< 0, 32, 64 or 128.
    bool of_floats = false;  ///< Its elements are Float32, which sums need to know. Other copies only move bits.
  };
  struct Launch {
    std::string entry;
    Formula blocks;  ///< The grid has one axis. No block runs if this is not positive.
    int threads = 0;
    int64_t shared_bytes = 0;
    /// The blocks loop over the work, so launch no more of them than the device runs at once.
    bool persistent = false;
    bool cooperative = false;  ///< Every block must be resident, because they wait for each other.
    std::vector<TensorMap> tensor_maps;
    bool starts_early = false;  ///< It waits for the launch before it by itself, so it may start while that runs.
    int cluster_blocks = 0;     ///< If not 0, each run of this many blocks is a cluster.
  };
  /// What the code takes for granted. A call that breaks some of it runs another `Variant`.
  struct Assumptions {
    struct Range {
      Formula value;
      int64_t least = 0;
      int64_t most = INT64_MAX;
      int64_t multiple_of = 1;
    };
    std::vector<int> aligned_parameters;
    std::vector<Range> ranges;
    bool distinct = false;  ///< No tensor is passed for an output and also for another parameter.
  };

  /// A call for which `condition` is 0 is refused.
  struct Requirement {
    Formula condition;
    std::string message;
  };

  /// A line that code with no printf of its own asks the runtime to print, or to raise.
  struct Message {
    std::vector<std::string> pieces;  ///< One more than the values, which stand between them.
    std::vector<DType> values;
    bool fails = false;
  };

  std::string name;    ///< The user's name for the function.
  std::string target;  ///< As Target::name.
  std::string source;
  std::string binary;  ///< SPIR-V, of which `source` is the listing; empty for other code.
  std::vector<Message> messages;
  std::vector<Symbol> symbols;
  std::vector<Parameter> parameters;
  std::vector<Parameter> workspaces;  ///< Uninitialised scratch tensors.
  std::vector<Launch> launches;
  Assumptions assumptions;
  std::vector<Requirement> requirements;
};

}  // namespace tegula
