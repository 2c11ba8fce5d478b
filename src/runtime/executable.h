#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/gpu.h"

namespace tegula {

struct Bundle;

/// What loads a piece of code and calls it.
enum class Engine : uint8_t {
  Tasks,      ///< A library for the host, with a block as a task.
  Fibers,     ///< A library for the host, with a thread as a fiber.
  Simulator,  ///< The same, with fault checks.
  Cuda,
  Vulkan,
  Metal,
  Hip,
};

/// A kernel that can be called, whether it was compiled or read from a file. Every method may be called from several
/// threads at once.
///
/// The code for the usual call is loaded at once. A call that breaks its assumptions, or whose tensors are on a GPU of
/// another architecture, asks for the code that it needs and keeps it.
class Executable {
 public:
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  virtual ~Executable();

  /// The code for the usual call.
  const Artifact& artifact() const;
  /// That of the code which the latest call ran; before any call, of the usual code.
  const Report& report() const;
  /// The parameters that a call allocates and returns, in that order.
  const std::vector<size_t>& outputs() const { return outputs_; }
  /// The GPU that runs it when no argument names one; else the host.
  Device device() const;
  /// All of its code, for a file. A simulated kernel gives that for the real device.
  virtual Bundle bundle() const = 0;

  /// Checks the arguments, one for each parameter, and runs. Tensors on a GPU are used in the order of `stream`.
  /// Workspaces on a GPU with streams come from `allocator` if there is one.
  void run(std::span<const Argument> arguments, void* stream, const Allocator& allocator = {});
  /// Checks the arguments, and gives the code that would run on them, for a caller that launches it by other means.
  std::pair<const Artifact&, Binding> plan(std::span<const Argument> arguments);
  /// Runs once, then `repeats` times, and returns the mean seconds of those. Copying host tensors is not counted.
  double time(std::span<const Argument> arguments, void* stream, int repeats);
  /// The seconds of each of `count` runs. A GPU times them itself, each from a cold L2 cache. Copies are not counted.
  std::vector<double> time_each(std::span<const Argument> arguments, void* stream, int count);

  /// If set, it is told once of each variant that has lost a fast path, when the first call needs that variant.
  std::function<void(const std::string&)> on_slow_call;

 protected:
  struct Code {
    Engine engine;
    Artifact artifact;
    std::string binary;
    Report report;
  };

  Executable() = default;
  /// Ends a constructor. `gpu` is null unless the engine is Cuda, Hip or Vulkan, here and below.
  void start(Code usual, const Gpu* gpu, std::vector<size_t> outputs);
  /// Code that does without these assumptions of the usual code, numbered as in `Variant::waived`.
  virtual Code code_for(const std::vector<int>& waived, const Gpu* gpu) const = 0;
  /// What each variant that calls have needed so far does without.
  std::vector<std::vector<int>> waivers() const;

 private:
  struct Build;
  struct Prepared;

  Prepared prepare(std::span<const Argument> arguments);
  Build& build_for(std::vector<int> waived, const Gpu* gpu, bool is_empty = false);
  void check_on_host(std::span<const Argument> arguments, const Device& device) const;

  /// A list that only grows, at its head. It needs no lock, so a call never waits for another's compile, nor the child
  /// of a fork for a thread that is gone.
  std::atomic<Build*> builds_ = nullptr;
  const Build* usual_ = nullptr;
  Device::Kind kind_ = Device::Kind::Host;  ///< Of the devices that run it.
  std::atomic<const Build*> latest_ = nullptr;
  std::vector<size_t> outputs_;
};

}  // namespace tegula
