#include "runtime/cuda/card.h"

#include <algorithm>

#include "runtime/cuda/nvrtc.h"
#include "runtime/shared_library.h"
#include "support/error.h"

namespace tegula::cuda {
namespace {

/// Freed workspaces up to this size stay in the pool, so that the next call need not map memory again.
constexpr uint64_t kPoolKeepsBytes = uint64_t{256} << 20;

DriverApi find_functions(const SharedLibrary& library) {
  DriverApi api{};
  library.bind(api.initialise, "cuInit");
  library.bind(api.version, "cuDriverGetVersion");
  library.bind(api.error_name, "cuGetErrorName");
  library.bind(api.error_text, "cuGetErrorString");
  library.bind(api.device_count, "cuDeviceGetCount");
  library.bind(api.device, "cuDeviceGet");
  library.bind(api.device_name, "cuDeviceGetName");
  library.bind(api.device_attribute, "cuDeviceGetAttribute");
  library.bind(api.retain_primary_context, "cuDevicePrimaryCtxRetain");
  library.bind(api.current_context, "cuCtxGetCurrent");
  library.bind(api.current_device, "cuCtxGetDevice");
  library.bind(api.push_context, "cuCtxPushCurrent_v2");
  library.bind(api.pop_context, "cuCtxPopCurrent_v2");
  library.bind(api.load_module, "cuModuleLoadData");
  library.bind(api.function, "cuModuleGetFunction");
  library.bind(api.set_function_attribute, "cuFuncSetAttribute");
  library.bind(api.blocks_per_processor, "cuOccupancyMaxActiveBlocksPerMultiprocessor");
  library.bind(api.launch, "cuLaunchKernelEx");
  library.bind(api.synchronise, "cuStreamSynchronize");
  library.bind(api.synchronise_device, "cuCtxSynchronize");
  library.bind(api.allocate, "cuMemAlloc_v2");
  library.bind(api.free, "cuMemFree_v2");
  library.bind(api.create_pool, "cuMemPoolCreate");
  library.bind(api.set_pool_attribute, "cuMemPoolSetAttribute");
  library.bind(api.allocate_in_order, "cuMemAllocFromPoolAsync");
  library.bind(api.free_in_order, "cuMemFreeAsync");
  library.bind(api.upload, "cuMemcpyHtoDAsync_v2");
  library.bind(api.download, "cuMemcpyDtoHAsync_v2");
  library.bind(api.fill_bytes, "cuMemsetD8Async");
  library.bind(api.create_event, "cuEventCreate");
  library.bind(api.destroy_event, "cuEventDestroy_v2");
  library.bind(api.record_event, "cuEventRecord");
  library.bind(api.time_between, "cuEventElapsedTime");
  library.bind(api.encode_tensor_map, "cuTensorMapEncodeTiled");
  return api;
}

}  // namespace

DriverApi Card::open(bool& is_installed) {
  static const SharedLibrary& library = *new SharedLibrary("libcuda.so.1");
  if (!library) throw Error({}, "NVIDIA's driver, libcuda.so.1, was not found ({})", library.failure());
  is_installed = true;
  try {
    return find_functions(library);
  } catch (const Error& error) {
    throw Error({}, "NVIDIA's driver is older than CUDA 12.0: {}", error.what());
  }
}

const Card& Card::current() {
  const Card& first = Driver::get().at(0);
  int handle = 0;
  // Asking for the device with no context is an error, which compute-sanitizer would count against the user's program.
  Handle context = nullptr;
  if (first.cuda.current_context(&context) != 0 || context == nullptr) return first;
  if (first.cuda.current_device(&handle) != 0) return first;
  const std::deque<Card>& gpus = Driver::get().gpus();
  const auto found = std::ranges::find_if(gpus, [&](const Card& card) { return card.handle_ == handle; });
  return found == gpus.end() ? first : *found;
}

Card::Card(const DriverApi& api, int index)
    : StreamGpu(api, {Device::Kind::Cuda, index}, "CUDA_LAUNCH_BLOCKING"), cuda(api) {
  constexpr int kHopper = 90;
  generation = 10 * attribute(DeviceAttribute::MajorCapability) + attribute(DeviceAttribute::MinorCapability);
  architecture = text("sm_{}{}", generation, generation >= kHopper ? "a" : "");
  processors = attribute(DeviceAttribute::Processors);
  shared_bytes = attribute(DeviceAttribute::BlockSharedBytes);
  check(cuda.version(&cuda_version), "cuDriverGetVersion", "reading the driver's version");
  starts_early = cuda_version >= 12030;
  cuda_version /= 1000;
}

std::string Card::compiler() const { return nvrtc_identity(cuda_version, architecture); }

std::string Card::compile(const Artifact& artifact, const std::string& wanted, const std::vector<std::string>& flags,
                          Report& report) const {
  return compile_cubin(artifact, wanted, flags, report, cuda_version);
}

int Card::attribute(DeviceAttribute which) const {
  int value = 0;
  check(cuda.device_attribute(&value, which, handle_), "cuDeviceGetAttribute", "describing the device");
  return value;
}

std::optional<int> Card::enter(std::string_view kernel) const {
  std::call_once(context_once_,
                 [&] { check(cuda.retain_primary_context(&context_, handle_), kernel, "opening the device"); });
  Handle current = nullptr;
  if (cuda.current_context(&current) == 0 && current == context_) return std::nullopt;
  check(cuda.push_context(context_), kernel, "entering the device's context");
  return 0;
}

void Card::leave(int /*way_back*/) const {
  Handle popped = nullptr;
  cuda.pop_context(&popped);
}

Result Card::reserve(Address& address, size_t bytes, Handle stream) const {
  std::call_once(pool_once_, [&] {
    const PoolProperties properties{.device = device.index};
    Handle pool = nullptr;
    if (attribute(DeviceAttribute::HasMemoryPools) == 0 || cuda.create_pool(&pool, &properties) != 0) return;
    uint64_t threshold = kPoolKeepsBytes;
    cuda.set_pool_attribute(pool, PoolAttribute::ReleaseThreshold, &threshold);
    pool_ = pool;
  });
  if (pool_ == nullptr) return StreamGpu::reserve(address, bytes, stream);
  return cuda.allocate_in_order(&address, bytes, pool_, stream);
}

void Card::release(Address address, Handle stream) const {
  if (pool_ == nullptr) return StreamGpu::release(address, stream);
  cuda.free_in_order(address, stream);
}

}  // namespace tegula::cuda
