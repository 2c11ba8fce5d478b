#pragma once

#include <cstdint>
#include <vector>

namespace tegula {

/// Which calls a kernel's code is for. The usual code takes for granted that addresses and strides are aligned, and
/// that no tensor is empty, huge or passed twice. A call that breaks some of that gets code that assumes all the rest.
struct Variant {
  enum class Trust : uint8_t {
    Usual,    ///< All of those assumptions.
    Small,    ///< Only that no tensor is huge.
    Nothing,  ///< It serves every call.
  };

  Trust trust = Trust::Usual;
  /// The assumptions that it does without, in ascending order. They are numbered as they stand in the usual code's
  /// `Artifact::Assumptions`: the aligned parameters, then the ranges, and then `distinct`.
  std::vector<int> waived;

  bool is_usual() const { return trust == Trust::Usual && waived.empty(); }
};

}  // namespace tegula
