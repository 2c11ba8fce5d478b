#pragma once

#include "runtime/export/bundle.h"

namespace tegula {

/// An exported kernel. It takes the first edition that the device can run, and compiles nothing.
class LoadedKernel final : public Executable {
 public:
  explicit LoadedKernel(const std::string& path) : LoadedKernel(read_bundle(path), path) {}
  /// `path` is for messages.
  LoadedKernel(Bundle bundle, std::string path);

  Bundle bundle() const override { return bundle_; }

 private:
  Code code_for(const std::vector<int>& waived, const Gpu* gpu) const override;
  const Bundle::Edition& edition_for(const Gpu* gpu) const;

  std::string path_;
  Bundle bundle_;
};

}  // namespace tegula
