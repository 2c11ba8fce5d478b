#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "driver/cache.h"
#include "driver/destination.h"
#include "runtime/binding.h"
#include "runtime/device_block.h"

namespace tegula {

struct CompileSettings {
  std::string target = "auto";
  bool simulate = false;
  std::vector<std::string> flags;  ///< For NVRTC or the host's compiler.
  /// For tests: text to run in place of what the emitter prints for the usual call.
  std::optional<std::string> source;
};

/// A compiled program. Every method may be called from several threads at once.
///
/// The code for the usual call is compiled at once. A call that breaks its assumptions, or whose tensors are on a GPU
/// of another architecture, compiles what it needs and keeps it.
class Kernel {
 public:
  Kernel(Program program, CompileSettings settings);
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  ~Kernel();

  /// The code for the usual call.
  const Lowered& lowered() const;
  const CacheOutcome& cache() const;
  /// The GPU that runs it when no argument names one; else the host.
  Device device() const;

  /// Checks the arguments, one for each parameter, and runs. Tensors on a GPU are used in the order of `stream`.
  /// Workspaces on a CUDA GPU come from `allocator` if there is one.
  void run(std::span<const Argument> arguments, void* stream, const Allocator& allocator = {});
  /// Checks the arguments, and gives the code that would run on them, for a caller that launches it by other means.
  std::pair<const Artifact&, Binding> plan(std::span<const Argument> arguments);
  /// Runs once, then `repeats` times, and returns the mean seconds of those. Copying host tensors is not counted.
  double time(std::span<const Argument> arguments, void* stream, int repeats);
  /// The seconds of each of `count` runs. A GPU times them itself, each from a cold L2 cache. Copies are not counted.
  std::vector<double> time_each(std::span<const Argument> arguments, void* stream, int count);

 private:
  struct Build;
  struct Prepared;

  Prepared prepare(std::span<const Argument> arguments);
  Build& build_for(Variant variant, const cuda::Gpu* gpu);
  std::unique_ptr<Build> compile(Variant variant, const cuda::Gpu* gpu) const;
  void check_on_host(std::span<const Argument> arguments, const Device& device) const;

  Program program_;
  CompileSettings settings_;
  Destination destination_;
  bool on_gpu_;
  /// A list that only grows, at its head. It needs no lock, so a call never waits for another's compile, nor the child
  /// of a fork for a thread that is gone.
  std::atomic<Build*> builds_ = nullptr;
  const Build* usual_;
};

struct DeviceDescription {
  Target target;
  std::string name;    ///< The target in full and the product.
  int processors = 0;  ///< A GPU's multiprocessors or the host's threads; 0 if the device does not tell.
};

/// The device that would run a kernel: the GPU of that index, or the current one, or the host.
DeviceDescription describe_device(const CompileSettings& settings, std::optional<int> index);
/// Its name.
std::string device_name(const CompileSettings& settings, std::optional<int> index);

}  // namespace tegula
