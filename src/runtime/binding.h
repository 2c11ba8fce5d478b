#pragma once

#include <span>
#include <vector>

#include "runtime/argument.h"
#include "support/artifact.h"
#include "support/error.h"

namespace tegula {

/// The arguments of one call, checked against an artifact's parameters.
struct Binding {
  /// The parameters and size symbols, as Call::words starts.
  std::vector<uint64_t> words;
  std::vector<int64_t> symbols;
  bool has_twins = false;  ///< An output is the same tensor as another parameter.
  Device device;           ///< Where all the tensors are; the host if there is none.
};

/// The refusal of a call that would be right with a copy of one input, which is also an output.
struct OverwrittenInput : Error {
  OverwrittenInput(const Error& error, size_t parameter) : Error(error), parameter(parameter) {}
  size_t parameter;
};

/// Checks one argument for each parameter, and reads the symbols from them. Throws an Error that names the parameter,
/// what was expected and what came. An absent tensor has the address 0.
Binding bind_arguments(const Artifact& artifact, std::span<const Argument> arguments);

/// The assumptions that a call breaks, numbered as in `Variant::waived`.
std::vector<int> broken_by(const Binding& binding, const Artifact::Assumptions& assumptions);

/// The tensor to allocate for a parameter or a workspace: its type, shape and strides, at the address 0.
Argument tensor_for(const Artifact::Parameter& parameter, std::span<const int64_t> symbols);

}  // namespace tegula
