#include "runtime/hip/gpu.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/hip/api.h"
#include "runtime/hip/hiprtc.h"
#include "runtime/hip/libraries.h"
#include "runtime/shared_library.h"
#include "runtime/streams/driver.h"
#include "runtime/streams/stream_module.h"

namespace tegula::hip {
namespace {

RuntimeApi find_functions(const SharedLibrary& library) {
  RuntimeApi api{};
  library.bind(api.initialise, "hipInit");
  library.bind(api.error_name, "hipDrvGetErrorName");
  library.bind(api.error_text, "hipDrvGetErrorString");
  library.bind(api.take_last_error, "hipGetLastError");
  library.bind(api.device_count, "hipGetDeviceCount");
  library.bind(api.device, "hipDeviceGet");
  library.bind(api.device_name, "hipDeviceGetName");
  library.bind(api.device_attribute, "hipDeviceGetAttribute");
  library.bind(api.device_properties, "hipGetDevicePropertiesR0600");
  library.bind(api.current_device, "hipGetDevice");
  library.bind(api.set_device, "hipSetDevice");
  library.bind(api.load_module, "hipModuleLoadData");
  library.bind(api.function, "hipModuleGetFunction");
  library.bind(api.blocks_per_processor, "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor");
  library.bind(api.launch, "hipModuleLaunchKernel");
  library.bind(api.launch_cooperative, "hipModuleLaunchCooperativeKernel");
  library.bind(api.synchronise, "hipStreamSynchronize");
  library.bind(api.synchronise_device, "hipDeviceSynchronize");
  library.bind(api.allocate, "hipMalloc");
  library.bind(api.free, "hipFree");
  library.bind(api.upload, "hipMemcpyHtoDAsync");
  library.bind(api.download, "hipMemcpyDtoHAsync");
  library.bind(api.fill_bytes, "hipMemsetD8Async");
  library.bind(api.create_event, "hipEventCreateWithFlags");
  library.bind(api.destroy_event, "hipEventDestroy");
  library.bind(api.record_event, "hipEventRecord");
  library.bind(api.time_between, "hipEventElapsedTime");
  return api;
}

/// It takes no memory from HIP's pools, which AMD marks as a beta.
class AmdGpu final : public streams::StreamGpu {
 public:
  // For streams::Driver.
  using Api = RuntimeApi;
  static constexpr std::string_view kPlatform = "HIP", kFamily = "hip", kDriver = "AMD's HIP";

  static RuntimeApi open(bool& is_installed) {
    const std::string path = find_rocm_library("libamdhip64");
    if (path.empty()) throw Error({}, "AMD's HIP, libamdhip64.so, was not found");
    is_installed = true;
    static const SharedLibrary& library = *new SharedLibrary(path);
    if (!library) throw Error({}, "AMD's HIP could not be opened: {}", library.failure());
    try {
      return find_functions(library);
    } catch (const Error& error) {
      throw Error({}, "AMD's HIP is older than ROCm 6.0: {}", error.what());
    }
  }

  AmdGpu(const RuntimeApi& api, int index)
      : StreamGpu(api, {Device::Kind::Hip, index}, "HIP_LAUNCH_BLOCKING"), hip(api) {
    DeviceProperties properties{};
    check(hip.device_properties(&properties, handle_), "hipGetDeviceProperties", "describing the device");
    const auto ends = [](char letter) { return letter == ':' || letter == '\0'; };
    architecture.assign(properties.architecture.begin(), std::ranges::find_if(properties.architecture, ends));
    if (architecture.starts_with("gfx")) generation = static_cast<int>(std::strtol(&architecture[3], nullptr, 16));
    processors = attribute(DeviceAttribute::Processors);
    shared_bytes = attribute(DeviceAttribute::BlockSharedBytes);
  }

  std::string compiler() const override { return hiprtc_identity(); }
  std::string compile(const Artifact& artifact, const std::string& wanted, const std::vector<std::string>& flags,
                      Report& report) const override {
    return compile_code_object(artifact, wanted, flags, report);
  }
  std::unique_ptr<Module> load(const Artifact& artifact, std::string binary) const override;

  int current_index(std::string_view kernel) const {
    int index = 0;
    check(hip.current_device(&index), kernel, "asking for the thread's device");
    return index;
  }

  const RuntimeApi& hip;

 private:
  std::optional<int> enter(std::string_view kernel) const override {
    const int before = current_index(kernel);
    if (before == device.index) return std::nullopt;
    check(hip.set_device(device.index), kernel, "entering the device");
    return before;
  }
  void leave(int way_back) const override { failed(hip.set_device(way_back)); }

  int attribute(DeviceAttribute which) const {
    int value = 0;
    check(hip.device_attribute(&value, which, handle_), "hipDeviceGetAttribute", "describing the device");
    return value;
  }
};

using Driver = streams::Driver<AmdGpu>;

class CodeObject final : public streams::StreamModule {
 public:
  using StreamModule::StreamModule;

 private:
  const AmdGpu& gpu_at(int index) const override { return Driver::get().at(index); }

  Result start(const Artifact::Launch& launch, Handle function, unsigned blocks, std::span<void*> arguments,
               const Call& call) const override {
    const RuntimeApi& hip = gpu_at(call.device).hip;
    const auto threads = static_cast<unsigned>(launch.threads);
    const auto shared_bytes = static_cast<unsigned>(launch.shared_bytes);
    if (uint64_t{blocks} * threads > UINT32_MAX) {
      throw UnsupportedError({}, "{}(): it has {} blocks of {} threads, but HIP launches fewer than 2^32 threads",
                             name_, blocks, threads)
          .hint("give each block more of the work");
    }
    if (launch.cooperative)
      return hip.launch_cooperative(function, blocks, 1, 1, threads, 1, 1, shared_bytes, call.stream, arguments.data());
    return hip.launch(function, blocks, 1, 1, threads, 1, 1, shared_bytes, call.stream, arguments.data(), nullptr);
  }
};

std::unique_ptr<Module> AmdGpu::load(const Artifact& artifact, std::string binary) const {
  return std::make_unique<CodeObject>(artifact, std::move(binary), gpu_count());
}

}  // namespace

const Gpu& gpu(std::optional<int> index) {
  return Driver::get().at(index ? *index : Driver::get().at(0).current_index("tegula"));
}

int gpu_count() { return static_cast<int>(Driver::get().gpus().size()); }

std::string driver_trouble() { return Driver::get().trouble(); }

}  // namespace tegula::hip
