#pragma once

#include <mutex>
#include <string>
#include <string_view>

#include "runtime/cuda/driver_api.h"
#include "runtime/streams/driver.h"

namespace tegula::cuda {

/// One CUDA device. Entering it makes its primary context, which PyTorch uses too, the thread's.
class Card final : public streams::StreamGpu {
 public:
  // For streams::Driver.
  using Api = DriverApi;
  static constexpr std::string_view kPlatform = "CUDA", kFamily = "cuda", kDriver = "NVIDIA's driver";
  static DriverApi open(bool& is_installed);
  Card(const DriverApi& api, int index);

  /// The device of this thread's current context, else the first.
  static const Card& current();

  std::string compiler() const override;
  std::string compile(const Artifact& artifact, const std::string& wanted, const std::vector<std::string>& flags,
                      Report& report) const override;
  std::unique_ptr<Module> load(const Artifact& artifact, std::string binary) const override;

  const DriverApi& cuda;
  int cuda_version = 0;       ///< The newest major version of CUDA that the driver runs.
  bool starts_early = false;  ///< A graph can capture a launch that starts early, as from CUDA 12.3.

 private:
  std::optional<int> enter(std::string_view kernel) const override;
  void leave(int way_back) const override;
  Result reserve(Address& address, size_t bytes, Handle stream) const override;
  void release(Address address, Handle stream) const override;

  int attribute(DeviceAttribute which) const;

  mutable std::once_flag context_once_;
  mutable Handle context_ = nullptr;
  mutable std::once_flag pool_once_;
  mutable Handle pool_ = nullptr;  ///< Null if the device has no stream-ordered allocator.
};

using Driver = streams::Driver<Card>;

}  // namespace tegula::cuda
