#include "runtime/cuda/card.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <deque>

#include "runtime/shared_library.h"
#include "support/error.h"

namespace tegula::cuda {
namespace {

/// Freed workspaces up to this size stay in the pool, so that the next call need not map memory again.
constexpr uint64_t kPoolKeepsBytes = uint64_t{256} << 20;

constexpr Result kNotInitialised = 3;
constexpr Result kStubLibrary = 34;
constexpr Result kNoDevice = 100;

std::atomic<bool> forked = false;

/// Whether the result tells of a kernel that went wrong while it ran: an illegal address, a timeout, a failed
/// assertion, and the run of codes from a stack error to an unspecified launch failure.
bool is_fault(Result result) {
  return result == 700 || result == 702 || result == 710 || (result >= 714 && result <= 719);
}

std::string describe(const DriverApi& api, Result result) {
  const char* name = nullptr;
  const char* words = nullptr;
  if (api.error_name(result, &name) != 0 || api.error_text(result, &words) != 0) return text("CUDA error {}", result);
  return text("{} ({})", words, name);
}

DriverApi find_functions(const SharedLibrary& library) {
  DriverApi api{};
  const auto find = [&]<class Pointer>(Pointer& function, const char* symbol) {
    function = library.get<Pointer>(symbol);
  };
  find(api.initialise, "cuInit");
  find(api.version, "cuDriverGetVersion");
  find(api.error_name, "cuGetErrorName");
  find(api.error_text, "cuGetErrorString");
  find(api.device_count, "cuDeviceGetCount");
  find(api.device, "cuDeviceGet");
  find(api.device_name, "cuDeviceGetName");
  find(api.device_attribute, "cuDeviceGetAttribute");
  find(api.retain_primary_context, "cuDevicePrimaryCtxRetain");
  find(api.current_context, "cuCtxGetCurrent");
  find(api.current_device, "cuCtxGetDevice");
  find(api.push_context, "cuCtxPushCurrent_v2");
  find(api.pop_context, "cuCtxPopCurrent_v2");
  find(api.load_module, "cuModuleLoadData");
  find(api.function, "cuModuleGetFunction");
  find(api.set_function_attribute, "cuFuncSetAttribute");
  find(api.blocks_per_processor, "cuOccupancyMaxActiveBlocksPerMultiprocessor");
  find(api.launch, "cuLaunchKernelEx");
  find(api.synchronise, "cuStreamSynchronize");
  find(api.synchronise_context, "cuCtxSynchronize");
  find(api.allocate, "cuMemAlloc_v2");
  find(api.free, "cuMemFree_v2");
  find(api.create_pool, "cuMemPoolCreate");
  find(api.set_pool_attribute, "cuMemPoolSetAttribute");
  find(api.allocate_in_order, "cuMemAllocFromPoolAsync");
  find(api.free_in_order, "cuMemFreeAsync");
  find(api.upload, "cuMemcpyHtoDAsync_v2");
  find(api.download, "cuMemcpyDtoHAsync_v2");
  find(api.fill_bytes, "cuMemsetD8Async");
  find(api.create_event, "cuEventCreate");
  find(api.destroy_event, "cuEventDestroy_v2");
  find(api.record_event, "cuEventRecord");
  find(api.time_between, "cuEventElapsedTime");
  find(api.encode_tensor_map, "cuTensorMapEncodeTiled");
  return api;
}

struct Driver {
  SharedLibrary library{"libcuda.so.1"};
  DriverApi api{};
  std::deque<Card> gpus;
  std::string failure;  ///< Why there is no device.
  bool is_broken = false;

  /// It is never destroyed, since kernels may outlive static objects.
  static Driver& get() {
    static Driver& driver = *new Driver;
    return driver;
  }

  Driver() {
    try {
      open();
    } catch (const Error& error) {
      failure = error.what();
      gpus.clear();
    }
  }

  void open() {
    if (!library) throw Error({}, "NVIDIA's driver, libcuda.so.1, was not found ({})", library.failure());
    is_broken = true;
    try {
      api = find_functions(library);
    } catch (const Error& error) {
      throw Error({}, "NVIDIA's driver is older than CUDA 12.0: {}", error.what());
    }
    int count = 0;
    Result result = api.initialise(0);
    if (result == 0) result = api.device_count(&count);
    is_broken = result != 0 && result != kNoDevice && result != kStubLibrary;
    if (result != 0) {
      throw Error(
          {}, "NVIDIA's driver did not start: {}{}", describe(api, result),
          result == kNotInitialised ? ", as after a fork from a process that had used CUDA; use \"spawn\"" : "");
    }
    if (count == 0) throw Error({}, "NVIDIA's driver sees no device");
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    for (int index = 0; index < count; ++index) gpus.emplace_back(api, index);
  }
};

}  // namespace

std::string Card::trouble() { return Driver::get().is_broken ? Driver::get().failure : ""; }

int Card::count() { return static_cast<int>(Driver::get().gpus.size()); }

Card& Card::get(int index) {
  if (forked) {
    throw UnsupportedError({}, "CUDA cannot be used after a fork from a process that had used it")
        .hint("start workers with multiprocessing's \"spawn\" method, or use target=\"cpu\"");
  }
  Driver& driver = Driver::get();
  if (driver.gpus.empty()) {
    throw UnsupportedError({}, "no CUDA device can be used: {}", driver.failure)
        .hint("simulate=True runs a CUDA kernel on the host, and tegula.lower gives its source");
  }
  if (index < 0 || index >= count())
    throw UnsupportedError({}, "there is no cuda:{}; the driver sees {}", index, count());
  return driver.gpus[index];
}

Card& Card::current() {
  Card& first = get(0);
  int device = 0;
  // Asking for the device with no context is an error, which compute-sanitizer would count against the user's program.
  Handle context = nullptr;
  if (first.api.current_context(&context) != 0 || context == nullptr) return first;
  if (first.api.current_device(&device) != 0) return first;
  std::deque<Card>& gpus = Driver::get().gpus;
  const auto found = std::ranges::find(gpus, device, &Card::device_);
  return found == gpus.end() ? first : *found;
}

Card::Card(const DriverApi& api, int index) : api(api), index(index) {
  check(api.device(&device_, index), "cuDeviceGet", "finding the device");
  capability = 10 * attribute(DeviceAttribute::MajorCapability) + attribute(DeviceAttribute::MinorCapability);
  processors = attribute(DeviceAttribute::Processors);
  shared_bytes = attribute(DeviceAttribute::BlockSharedBytes);
  check(api.version(&cuda_version), "cuDriverGetVersion", "reading the driver's version");
  cuda_version /= 1000;
}

int Card::attribute(DeviceAttribute which) const {
  int value = 0;
  check(api.device_attribute(&value, which, device_), "cuDeviceGetAttribute", "describing the device");
  return value;
}

void Card::check(Result result, std::string_view kernel, std::string_view action) const {
  if (result == 0) return;
  const std::string message = text("{}(): {} failed on cuda:{}: {}", kernel, action, index, describe(api, result));
  if (result == kOutOfMemory) throw UnsupportedError({}, "{}", message);
  if (!is_fault(result)) throw Error({}, "{}", message);
  const std::lock_guard lock(last_kernel_mutex_);
  throw Error({}, "{}. A device reports a fault late, and is unusable after it; {}", message,
              last_kernel_.empty() ? "Tegula had launched no kernel on it"
                                   : text("the last kernel that Tegula launched on it was `{}`", last_kernel_))
      .hint("CUDA_LAUNCH_BLOCKING=1 reports a fault at its own launch, and simulate=True gives its line");
}

std::string Card::name() const {
  std::array<char, 256> product{};
  check(api.device_name(product.data(), product.size() - 1, device_), "tegula", "asking for the device's name");
  return product.data();
}

Handle Card::module_of(const std::string& cubin, std::string_view kernel) {
  const std::lock_guard lock(modules_mutex_);
  if (const auto found = modules_.find(cubin); found != modules_.end()) return found->second;
  Handle module = nullptr;
  check(api.load_module(&module, cubin.data()), kernel, "loading the code");
  return modules_[cubin] = module;
}

void Card::wait(Handle stream, std::string_view kernel) {
  const CurrentContext context(*this, kernel);
  check(api.synchronise(stream), kernel, "the kernel");
}

void Card::note_launch(const std::string& kernel) {
  const std::lock_guard lock(last_kernel_mutex_);
  last_kernel_ = kernel;
}

CurrentContext::CurrentContext(Card& gpu, std::string_view kernel) : gpu_(gpu) {
  std::call_once(gpu.context_once_, [&] {
    gpu.check(gpu.api.retain_primary_context(&gpu.context_, gpu.device_), kernel, "opening the device");
  });
  Handle current = nullptr;
  if (gpu.api.current_context(&current) == 0 && current == gpu.context_) return;
  gpu.check(gpu.api.push_context(gpu.context_), kernel, "entering the device's context");
  pushed_ = true;
}

CurrentContext::~CurrentContext() {
  Handle popped = nullptr;
  if (pushed_) gpu_.api.pop_context(&popped);
}

DeviceMemory::DeviceMemory(Card& gpu, Handle stream, size_t bytes, std::string_view kernel)
    : gpu_(gpu), stream_(stream) {
  std::call_once(gpu.pool_once_, [&] {
    const PoolProperties properties{.device = gpu.index};
    Handle pool = nullptr;
    if (gpu.attribute(DeviceAttribute::HasMemoryPools) == 0 || gpu.api.create_pool(&pool, &properties) != 0) return;
    uint64_t threshold = kPoolKeepsBytes;
    gpu.api.set_pool_attribute(pool, PoolAttribute::ReleaseThreshold, &threshold);
    gpu.pool_ = pool;
  });
  bytes = std::max<size_t>(bytes, 1);
  const Result result = gpu.pool_ != nullptr ? gpu.api.allocate_in_order(&address_, bytes, gpu.pool_, stream)
                                             : gpu.api.allocate(&address_, bytes);
  if (result != 0) gpu.check(result, kernel, text("allocating {} bytes", bytes));
}

DeviceMemory::~DeviceMemory() {
  if (gpu_.pool_ != nullptr) {
    gpu_.api.free_in_order(address_, stream_);
  } else {
    gpu_.api.synchronise(stream_);
    gpu_.api.free(address_);
  }
}

}  // namespace tegula::cuda
