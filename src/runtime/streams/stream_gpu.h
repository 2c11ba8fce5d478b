#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>

#include "runtime/gpu.h"
#include "runtime/streams/api.h"

namespace tegula::streams {

/// The driver's words for a result, and its name.
std::string describe(const Api& api, Result result);

/// A GPU whose driver takes work in streams, as CUDA's and HIP's do. A vendor adds its compiler, its module, and the
/// way to enter the device.
class StreamGpu : public Gpu {
 public:
  /// Makes the device this thread's for a scope.
  class Entered {
   public:
    Entered(const StreamGpu& gpu, std::string_view kernel) : gpu_(gpu), way_back_(gpu.enter(kernel)) {}
    Entered(const Entered&) = delete;
    Entered& operator=(const Entered&) = delete;
    ~Entered() {
      if (way_back_) gpu_.leave(*way_back_);
    }

   private:
    const StreamGpu& gpu_;
    std::optional<int> way_back_;
  };

  /// Uninitialised memory, aligned to 256 bytes, for the work that enters a stream while this object lives. The device
  /// must have been entered.
  class Memory {
   public:
    Memory(const StreamGpu& gpu, Handle stream, size_t bytes, std::string_view kernel);
    Memory(const Memory&) = delete;
    Memory& operator=(const Memory&) = delete;
    ~Memory() { gpu_.release(address_, stream_); }

    Address address() const { return address_; }

   private:
    const StreamGpu& gpu_;
    Handle stream_;
    Address address_ = 0;
  };

  /// `blocking_variable` is the environment variable under which the driver waits for each launch.
  StreamGpu(const Api& api, Device place, const char* blocking_variable);

  std::string name() const override;
  std::unique_ptr<DeviceBlock> allocate(size_t bytes, const void* source) const override;
  void run(Module& module, const Artifact& artifact, Binding binding, std::span<const Argument> arguments, void* stream,
           const Allocator& allocator) const override;
  void wait(void* stream, std::string_view kernel) const override;
  std::vector<double> time(void* stream, int count, const std::function<void()>& work) const override;

  /// Whether `result` is a failure. The driver forgets it, or PyTorch would later take it for one of its own.
  bool failed(Result result) const;
  /// Throws an Error unless `result` is success: "`kernel`(): `action` failed", with the driver's words.
  void check(Result result, std::string_view kernel, std::string_view action) const {
    if (failed(result)) raise(result, kernel, action);
  }
  /// Loads code, once for each text and for good: a graph may still hold it, and unloading spoils any capture that is
  /// under way. The device must have been entered.
  Handle module_of(const std::string& binary, std::string_view kernel) const;
  /// A copy of a kernel's name that outlives the kernel.
  const std::string& lasting(const std::string& kernel) const;
  /// Remembers whom to suspect when a later call reports a fault. The name must be a lasting one.
  void note_launch(const std::string& kernel, Handle stream) const {
    if (stream != nullptr) used_other_streams_.store(true, std::memory_order_relaxed);
    last_kernel_.store(&kernel, std::memory_order_release);
  }
  /// The default stream does not wait for those that were made non-blocking, as PyTorch's are.
  bool has_used_other_streams() const { return used_other_streams_; }

  const Api& api;

 protected:
  /// Gives what `leave` takes, or nothing if the thread was on this device already.
  virtual std::optional<int> enter(std::string_view kernel) const = 0;
  virtual void leave(int way_back) const = 0;
  /// For `Memory`. These serve a driver with no allocator that follows the order of a stream.
  virtual Result reserve(Address& address, size_t bytes, Handle stream) const;
  virtual void release(Address address, Handle stream) const;

  int handle_ = 0;  ///< The driver's for the device.

 private:
  [[noreturn]] void raise(Result result, std::string_view kernel, std::string_view action) const;

  const char* blocking_variable_;
  mutable std::mutex modules_mutex_;
  mutable std::unordered_map<std::string, Handle> modules_;
  mutable std::set<std::string> names_;
  mutable std::atomic<const std::string*> last_kernel_ = nullptr;
  mutable std::atomic<bool> used_other_streams_ = false;
};

}  // namespace tegula::streams
