#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "runtime/module.h"
#include "runtime/streams/stream_gpu.h"

namespace tegula::streams {

/// Compiled code that is loaded on each device at its first call there. That device must have been entered.
class StreamModule : public Module {
 public:
  StreamModule(const Artifact& artifact, std::string binary, size_t device_count);
  void run(const Call& call) final;

 protected:
  virtual const StreamGpu& gpu_at(int index) const = 0;
  /// Readies an entry point that has just been found.
  virtual void prepare(const Artifact::Launch& /*launch*/, Handle /*function*/, int /*device*/) const {}
  /// Puts one launch in the call's stream. `arguments` points at each of the call's words, and has room for the maps.
  virtual Result start(const Artifact::Launch& launch, Handle function, unsigned blocks, std::span<void*> arguments,
                       const Call& call) const = 0;

  std::string name_;

 private:
  struct Entry {
    const std::string* kernel = nullptr;  ///< Its lasting name.
    Handle function = nullptr;
    int64_t resident_blocks = 0;  ///< How many the device runs at once; only if the launch needs to know.
  };
  struct Loaded {
    std::once_flag once;
    std::vector<Entry> entries;
  };

  std::vector<Entry> load(const StreamGpu& gpu) const;
  void launch(const StreamGpu& gpu, const Artifact::Launch& launch, const Entry& entry, const Call& call) const;

  std::vector<Artifact::Launch> launches_;
  std::string binary_;
  std::vector<Loaded> loaded_;  ///< For each device.
};

}  // namespace tegula::streams
