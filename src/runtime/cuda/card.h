#pragma once

#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "runtime/cuda/driver_api.h"

namespace tegula::cuda {

/// One CUDA device. The driver is opened at the first need, and never closed.
class Card {
 public:
  /// Throws UnsupportedError, saying what is missing, if there is no such device or this process cannot use it.
  static Card& get(int index);
  /// The device of this thread's current context, else the first.
  static Card& current();
  static int count();
  /// Why a driver that is installed cannot be used; empty if it can, or if there is no driver or no device.
  static std::string trouble();

  Card(const DriverApi& api, int index);

  /// Throws an Error unless `result` is success: "`kernel`(): `action` failed", with the driver's words.
  void check(Result result, std::string_view kernel, std::string_view action) const;
  /// The product, such as "NVIDIA H100 80GB HBM3".
  std::string name() const;
  /// Loads code, once for each text and for good: a graph may still hold it, and unloading spoils any capture that is
  /// under way. Needs the device's context.
  Handle module_of(const std::string& cubin, std::string_view kernel);
  /// Returns once the stream's work, which ends with `kernel`, is done.
  void wait(Handle stream, std::string_view kernel);
  /// Remembers whom to suspect when a later call reports a fault.
  void note_launch(const std::string& kernel);

  const DriverApi& api;
  const int index;
  int capability = 0;  ///< 90 for Hopper.
  int processors = 0;
  int shared_bytes = 0;  ///< For one block.
  int cuda_version = 0;  ///< The newest major version of CUDA that the driver runs.

 private:
  friend class CurrentContext;
  friend class DeviceMemory;

  int attribute(DeviceAttribute which) const;

  int device_ = 0;
  std::once_flag context_once_;
  Handle context_ = nullptr;
  std::once_flag pool_once_;
  Handle pool_ = nullptr;  ///< Null if the device has no stream-ordered allocator.
  std::mutex modules_mutex_;
  std::unordered_map<std::string, Handle> modules_;
  mutable std::mutex last_kernel_mutex_;
  std::string last_kernel_;
};

/// Makes a device's primary context, which PyTorch uses too, this thread's for a scope.
class CurrentContext {
 public:
  CurrentContext(Card& gpu, std::string_view kernel);
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext();

 private:
  Card& gpu_;
  bool pushed_ = false;
};

/// Uninitialised memory, aligned to 256 bytes, for the work that enters a stream while this object lives. Needs the
/// device's context.
class DeviceMemory {
 public:
  DeviceMemory(Card& gpu, Handle stream, size_t bytes, std::string_view kernel);
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  Address address() const { return address_; }

 private:
  Card& gpu_;
  Handle stream_;
  Address address_ = 0;
};

}  // namespace tegula::cuda
