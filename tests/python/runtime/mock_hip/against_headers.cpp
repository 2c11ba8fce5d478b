// Compiles only if AMD's header, the mock and Tegula's own declarations agree.

#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include <cstddef>
#include <type_traits>

#include "runtime/hip/api.h"

#define MOCK_FUNCTIONS namespace functions
#include "runtime.cpp"

namespace ours = tegula::hip;

/// What a calling convention sees of a parameter.
template <class T>
constexpr int kKind = sizeof(T) * (std::is_floating_point_v<T> ? -1 : 1);

template <class R, class... As, class S, class... Bs>
constexpr bool alike(R (*)(As...), S (*)(Bs...)) {
  return kKind<R> == kKind<S> && ((kKind<As> == kKind<Bs>)&&...);
}

constexpr ours::RuntimeApi kApi{};
/// Some of AMD's functions also have a template for C++, which this leaves out.
template <class R, class... As>
constexpr auto plain(R (*function)(As...)) {
  return function;
}
#define AGREE(member, name) static_assert(alike(kApi.member, plain(::name)) && alike(kApi.member, functions::name))

AGREE(initialise, hipInit);
AGREE(error_name, hipDrvGetErrorName);
AGREE(error_text, hipDrvGetErrorString);
AGREE(take_last_error, hipGetLastError);
AGREE(device_count, hipGetDeviceCount);
AGREE(device, hipDeviceGet);
AGREE(device_name, hipDeviceGetName);
AGREE(device_attribute, hipDeviceGetAttribute);
AGREE(device_properties, hipGetDevicePropertiesR0600);
AGREE(current_device, hipGetDevice);
AGREE(set_device, hipSetDevice);
AGREE(load_module, hipModuleLoadData);
AGREE(function, hipModuleGetFunction);
AGREE(blocks_per_processor, hipModuleOccupancyMaxActiveBlocksPerMultiprocessor);
AGREE(launch, hipModuleLaunchKernel);
AGREE(launch_cooperative, hipModuleLaunchCooperativeKernel);
AGREE(synchronise, hipStreamSynchronize);
AGREE(synchronise_device, hipDeviceSynchronize);
AGREE(free, hipFree);
AGREE(upload, hipMemcpyHtoDAsync);
AGREE(download, hipMemcpyDtoHAsync);
AGREE(fill_bytes, hipMemsetD8Async);
AGREE(create_event, hipEventCreateWithFlags);
AGREE(destroy_event, hipEventDestroy);
AGREE(record_event, hipEventRecord);
AGREE(time_between, hipEventElapsedTime);
static_assert(alike(kApi.allocate, static_cast<hipError_t (*)(void**, size_t)>(::hipMalloc)));

constexpr bool all_equal(auto first, auto... others) {
  return ((static_cast<long>(first) == static_cast<long>(others)) && ...);
}
static_assert(all_equal(sizeof(hipDeviceProp_tR0600), sizeof(ours::DeviceProperties), kPropertiesBytes));
static_assert(all_equal(offsetof(hipDeviceProp_tR0600, gcnArchName), offsetof(ours::DeviceProperties, architecture),
                        kArchitectureOffset));
static_assert(all_equal(hipDeviceAttributeMultiprocessorCount, ours::DeviceAttribute::Processors,
                        kProcessorsAttribute));
static_assert(all_equal(hipDeviceAttributeMaxSharedMemoryPerBlock, ours::DeviceAttribute::BlockSharedBytes,
                        kSharedBytesAttribute));
static_assert(all_equal(hipErrorOutOfMemory, tegula::streams::kOutOfMemory, kOutOfMemory));
static_assert(all_equal(hipErrorNotInitialized, tegula::streams::kNotInitialised));
static_assert(all_equal(hipErrorNoDevice, tegula::streams::kNoDevice, kNoDevice));
static_assert(all_equal(hipErrorCooperativeLaunchTooLarge, tegula::streams::kCooperativeLaunchTooLarge,
                        kCooperativeLaunchTooLarge));
static_assert(all_equal(hipErrorInvalidValue, kInvalidValue) && all_equal(hipErrorInvalidDevice, kInvalidDevice));
static_assert(all_equal(hipErrorInvalidImage, kInvalidImage) && all_equal(hipErrorNoBinaryForGpu, kNoBinaryForGpu));
static_assert(all_equal(hipErrorNotFound, kNotFound) && all_equal(hipErrorIllegalAddress, kIllegalAddress));
