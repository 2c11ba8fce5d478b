#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "support/artifact.h"

namespace tegula {

/// The checked arguments of one call, all in the memory where the code runs.
struct Call {
  /// An entry point's arguments up to the tensor maps, each in the low bytes of its word.
  std::span<const uint64_t> words;
  std::span<const int64_t> symbols;  ///< For evaluating formulas.
  int device = 0;
  void* stream = nullptr;
};

/// An artifact's code, compiled and loaded.
class Module {
 public:
  virtual ~Module() = default;
  /// Runs every launch of the artifact in order. Safe to call from several threads.
  virtual void run(const Call& call) = 0;
};

}  // namespace tegula
