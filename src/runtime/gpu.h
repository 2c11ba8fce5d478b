#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/binding.h"
#include "runtime/device_block.h"
#include "runtime/module.h"
#include "support/report.h"

namespace tegula {

/// A GPU with memory of its own, of any vendor. `runtime/gpus.h` finds one, which then lasts as long as the process.
/// Every method may be called from several threads at once.
class Gpu {
 public:
  virtual ~Gpu() = default;

  /// The product, such as "NVIDIA H100 80GB HBM3".
  virtual std::string name() const = 0;

  /// Changes whenever `compile` might give another binary for the same request.
  virtual std::string compiler() const = 0;
  /// The artifact's binary for `architecture`, which is this GPU's or one that it can run. It may add to the report.
  virtual std::string compile(const Artifact& artifact, const std::string& architecture,
                              const std::vector<std::string>& flags, Report& report) const = 0;
  /// The module serves every GPU of this one's `generation`.
  virtual std::unique_ptr<Module> load(const Artifact& artifact, std::string binary) const = 0;

  /// A copy of `bytes` at `source`, or uninitialised memory if that is null.
  virtual std::unique_ptr<DeviceBlock> allocate(size_t bytes, const void* source) const = 0;
  /// Allocates the workspaces, from `allocator` if it can use one, and runs the module in `stream`. Tensors on the
  /// host are copied there and back.
  virtual void run(Module& module, const Artifact& artifact, Binding binding, std::span<const Argument> arguments,
                   void* stream, const Allocator& allocator) const = 0;
  /// Returns once the work in a Call's stream, which ends with `kernel`, is done.
  virtual void wait(void* stream, std::string_view kernel) const = 0;
  /// The seconds that the work takes which each of `count` calls of `work` puts in a Call's stream.
  virtual std::vector<double> time(void* stream, int count, const std::function<void()>& work) const = 0;

  Device device;
  // These are empty or 0 if the driver does not tell.
  std::string architecture;  ///< As its compiler spells it: "sm_90a", "gfx942".
  int generation = 0;        ///< The vendor's number for that: 90, 0x942.
  int processors = 0;
  int64_t shared_bytes = 0;  ///< For one block.
};

}  // namespace tegula
