#pragma once

#include <functional>
#include <string>
#include <vector>

#include "driver/cache.h"
#include "driver/destination.h"
#include "runtime/executable.h"

namespace tegula {

struct CompileSettings {
  std::string target = "auto";
  bool simulate = false;
  std::vector<std::string> flags;  ///< For NVRTC or the host's compiler.
  /// Takes the text that the emitter printed, the target's name and whether it is for the usual call. Gives the text to
  /// compile, which is then not cached.
  std::function<std::string(const std::string&, const std::string&, bool)> edit;
};

/// A compiled program. It compiles the code for an unusual call when the first one comes.
class Kernel final : public Executable {
 public:
  /// `out_idx` names the outputs. Negative indices count from the end.
  Kernel(Program program, CompileSettings settings, const std::vector<int64_t>& out_idx = {});

  /// The code for the usual call.
  const Lowered& lowered() const { return usual_.lowered; }
  const CacheOutcome& cache() const { return usual_.cache; }
  const Destination& destination() const { return destination_; }
  Bundle bundle() const override;

 private:
  Code code_for(const std::vector<int>& waived, const Gpu* gpu) const override;
  Compiled compile(const Variant& variant, const Gpu* gpu) const;
  Compiled compile(const Variant& variant, const Target& target, const Backend& backend) const;

  Program program_;
  CompileSettings settings_;
  Destination destination_;
  const Gpu* gpu_ = nullptr;  ///< That of the usual call.
  Compiled usual_;
};

}  // namespace tegula
