#pragma once

#include <pthread.h>

#include <atomic>
#include <deque>
#include <string>

#include "runtime/streams/stream_gpu.h"
#include "support/error.h"

namespace tegula::streams {

/// A vendor's driver and its devices. It is opened at the first need and never closed, since kernels may outlive
/// static objects.
///
/// `VendorGpu` is a StreamGpu that is made from its `Api` and an index. It has the words `kPlatform`, `kFamily` and
/// `kDriver`, as in "CUDA", "cuda" and "NVIDIA's driver". Its `open(is_installed)` gives the Api, or throws an Error.
template <class VendorGpu>
class Driver {
 public:
  static Driver& get() {
    static Driver& driver = *new Driver;
    return driver;
  }

  const std::deque<VendorGpu>& gpus() const { return gpus_; }
  /// Why a driver that is installed cannot be used; empty if it can, or if there is no driver or no device.
  std::string trouble() const { return is_broken_ ? failure_ : ""; }

  /// Throws UnsupportedError, saying what is missing, if there is no such device or this process cannot use it.
  const VendorGpu& at(int index) const {
    if (forked_) {
      throw UnsupportedError({}, "{} cannot be used after a fork from a process that had used it", VendorGpu::kPlatform)
          .hint("start workers with multiprocessing's \"spawn\" method, or use target=\"cpu\"");
    }
    if (gpus_.empty()) {
      throw UnsupportedError({}, "no {} device can be used: {}", VendorGpu::kPlatform, failure_)
          .hint(text("simulate=True runs a {} kernel on the host, and tegula.lower gives its source",
                     VendorGpu::kPlatform));
    }
    if (index < 0 || index >= std::ssize(gpus_))
      throw UnsupportedError({}, "there is no {}:{}; the driver sees {}", VendorGpu::kFamily, index, gpus_.size());
    return gpus_[index];
  }

 private:
  Driver() {
    try {
      api_ = VendorGpu::open(is_broken_);
      start();
    } catch (const Error& error) {
      failure_ = error.what();
      gpus_.clear();
    }
  }

  void start() {
    constexpr Result kStubLibrary = 34;
    int count = 0;
    Result result = api_.initialise(0);
    if (result == 0) result = api_.device_count(&count);
    is_broken_ = result != 0 && result != kNoDevice && result != kStubLibrary;
    if (result != 0) {
      const char* cause =
          result == kNotInitialised ? ", as after a fork from a process that had used it; use \"spawn\"" : "";
      throw Error({}, "{} did not start: {}{}", VendorGpu::kDriver, describe(api_, result), cause);
    }
    if (count == 0) throw Error({}, "{} sees no device", VendorGpu::kDriver);
    pthread_atfork(nullptr, nullptr, [] { forked_ = true; });
    for (int index = 0; index < count; ++index) gpus_.emplace_back(api_, index);
  }

  static inline std::atomic<bool> forked_ = false;
  typename VendorGpu::Api api_{};
  std::deque<VendorGpu> gpus_;
  std::string failure_;  ///< Why there is no device.
  bool is_broken_ = false;
};

}  // namespace tegula::streams
