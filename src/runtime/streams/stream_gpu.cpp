#include "runtime/streams/stream_gpu.h"

#include <algorithm>
#include <array>

#include "support/error.h"

namespace tegula::streams {

/// Whether the result tells of a kernel that went wrong while it ran: an illegal address, a timeout, a failed
/// assertion, and the run of codes from a stack error to an unspecified launch failure.
static bool is_fault(Result result) {
  return result == 700 || result == 702 || result == 710 || (result >= 714 && result <= 719);
}

std::string describe(const Api& api, Result result) {
  const char* name = nullptr;
  const char* words = nullptr;
  if (api.error_name(result, &name) != 0 || api.error_text(result, &words) != 0) return text("error {}", result);
  return text("{} ({})", words, name);
}

StreamGpu::StreamGpu(const Api& api, Device place, const char* blocking_variable)
    : api(api), blocking_variable_(blocking_variable) {
  device = place;
  check(api.device(&handle_, place.index), "tegula", "finding the device");
}

bool StreamGpu::failed(Result result) const {
  if (result != 0 && api.take_last_error != nullptr) api.take_last_error();
  return result != 0;
}

void StreamGpu::raise(Result result, std::string_view kernel, std::string_view action) const {
  const std::string message =
      text("{}(): {} failed on {}: {}", kernel, action, to_string(device), describe(api, result));
  if (result == kOutOfMemory) throw UnsupportedError({}, "{}", message);
  if (!is_fault(result)) throw Error({}, "{}", message);
  const std::string* last = last_kernel_;
  throw Error({}, "{}. A device reports a fault late, and is unusable after it; {}", message,
              last == nullptr ? "Tegula had launched no kernel on it"
                              : text("the last kernel that Tegula launched on it was `{}`", *last))
      .hint(text("{}=1 reports a fault at its own launch, and simulate=True gives its line", blocking_variable_));
}

std::string StreamGpu::name() const {
  std::array<char, 256> product{};
  check(api.device_name(product.data(), product.size() - 1, handle_), "tegula", "asking for the device's name");
  return product.data();
}

Handle StreamGpu::module_of(const std::string& binary, std::string_view kernel) const {
  const std::lock_guard lock(modules_mutex_);
  // The driver gets the copy that lasts, since HIP's may go on reading it.
  auto& [image, module] = *modules_.try_emplace(binary).first;
  if (module == nullptr) {
    Handle loaded = nullptr;
    check(api.load_module(&loaded, image.data()), kernel, "loading the code");
    module = loaded;
  }
  return module;
}

void StreamGpu::wait(void* stream, std::string_view kernel) const {
  const Entered entered(*this, kernel);
  check(api.synchronise(stream), kernel, "the kernel");
}

const std::string& StreamGpu::lasting(const std::string& kernel) const {
  const std::lock_guard lock(modules_mutex_);
  return *names_.insert(kernel).first;
}

Result StreamGpu::reserve(Address& address, size_t bytes, Handle /*stream*/) const {
  return api.allocate(&address, bytes);
}

void StreamGpu::release(Address address, Handle stream) const {
  failed(api.synchronise(stream));
  failed(api.free(address));
}

StreamGpu::Memory::Memory(const StreamGpu& gpu, Handle stream, size_t bytes, std::string_view kernel)
    : gpu_(gpu), stream_(stream) {
  const Result result = gpu.reserve(address_, std::max<size_t>(bytes, 1), stream);
  if (result != 0) gpu.check(result, kernel, text("allocating {} bytes", bytes));
}

}  // namespace tegula::streams
