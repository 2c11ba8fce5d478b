// A stand-in for libcuda.so.1 with two Hopper devices. It is compiled against the toolkit's cuda.h, so its symbols and
// structures are the real ones. Device memory is the host's, and every kernel copies its first argument to its second.

#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "runtime/cuda/driver_api.h"

namespace {

namespace ours = tegula::cuda;

static_assert(sizeof(ours::LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(sizeof(ours::LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(offsetof(ours::LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(sizeof(ours::PoolProperties) == sizeof(CUmemPoolProps));
static_assert(sizeof(ours::EncodedTensorMap) == sizeof(CUtensorMap));
static_assert(alignof(ours::EncodedTensorMap) >= alignof(CUtensorMap));
static_assert(tegula::streams::kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(static_cast<int>(ours::MapElement::Bytes1) == CU_TENSOR_MAP_DATA_TYPE_UINT8);
static_assert(static_cast<int>(ours::MapElement::Bytes2) == CU_TENSOR_MAP_DATA_TYPE_UINT16);
static_assert(static_cast<int>(ours::MapElement::Bytes4) == CU_TENSOR_MAP_DATA_TYPE_UINT32);
static_assert(static_cast<int>(ours::MapElement::Bytes8) == CU_TENSOR_MAP_DATA_TYPE_UINT64);
static_assert(static_cast<int>(ours::MapElement::Float32) == CU_TENSOR_MAP_DATA_TYPE_FLOAT32);
static_assert(static_cast<int>(ours::MapSwizzle::Bytes32) == CU_TENSOR_MAP_SWIZZLE_32B);
static_assert(static_cast<int>(ours::MapSwizzle::Bytes64) == CU_TENSOR_MAP_SWIZZLE_64B);
static_assert(static_cast<int>(ours::MapSwizzle::Bytes128) == CU_TENSOR_MAP_SWIZZLE_128B);
static_assert(static_cast<int>(ours::MapPromotion::Bytes128) == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);

constexpr int kProcessors = 4;
constexpr int kSharedBytes = 227 * 1024;

struct Function {
  int shared_limit = 48 * 1024;
};

char contexts[2];
thread_local std::vector<CUcontext> context_stack;
std::map<CUdeviceptr, size_t> allocations;
std::string events;
double milliseconds = 0;  ///< The device's clock. A launch takes one for each block.

CUdevice current_device() { return reinterpret_cast<char*>(context_stack.back()) - contexts; }

template <class Number>
std::string list(const Number* values, size_t count) {
  std::string text = "[";
  for (size_t index = 0; index < count; ++index) text += std::to_string(values[index]) + ",";
  return text + "]";
}

/// Notes a call as a Python dict, whose other items are `fields`.
template <class... Fields>
CUresult note(const char* call, const Fields&... fields) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  std::ostringstream line;
  line << "{'call':'" << call << "','device':" << current_device();
  (line << ... << fields);
  events += line.str() + "},";
  return CUDA_SUCCESS;
}

bool is_allocated(CUdeviceptr address, size_t bytes) {
  auto block = allocations.upper_bound(address);
  return block != allocations.begin() && (--block, address + bytes <= block->first + block->second);
}

uintptr_t number(const void* handle) { return reinterpret_cast<uintptr_t>(handle); }

}  // namespace

extern "C" {

// Set by the tests.
int mock_words = 0;       ///< How many arguments of a launch to note.
int mock_copy_bytes = 0;  ///< How much a kernel copies.
int mock_room = 0;        ///< If set, the most blocks that a cooperative launch may have.
int mock_fault = 0;       ///< What launching and waiting return.

/// The calls since the last time.
const char* mock_take_events() {
  static std::string taken;
  taken = "[" + events + "]";
  events.clear();
  return taken.c_str();
}

int mock_live_allocations() { return allocations.size(); }

CUresult cuInit(unsigned flags) { return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

CUresult cuDriverGetVersion(int* version) {
  const char* chosen = std::getenv("MOCK_CUDA_VERSION");
  *version = chosen != nullptr ? std::atoi(chosen) : CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_OTHER";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "the mock refused";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = 2;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const char* chosen = std::getenv("MOCK_CUDA_CAPABILITY");
  const int capability = chosen != nullptr ? std::atoi(chosen) : 90;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = kProcessors; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability % 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = kSharedBytes; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = device == 0; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(contexts + device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_stack.empty() ? nullptr : context_stack.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *device = current_device();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (std::memcmp(image, "\177ELF", 4) != 0) return CUDA_ERROR_INVALID_IMAGE;
  *module = reinterpret_cast<CUmodule>(new std::map<std::string, Function>);
  return note("load");
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = reinterpret_cast<CUfunction>(&(*reinterpret_cast<std::map<std::string, Function>*>(module))[name]);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) return CUDA_SUCCESS;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > kSharedBytes)
    return CUDA_ERROR_INVALID_VALUE;
  reinterpret_cast<Function*>(function)->shared_limit = value;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction /*function*/, int /*threads*/,
                                                     size_t shared) {
  *blocks = 2 * shared > kSharedBytes ? 1 : 2;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** /*extra*/) {
  if (config->sharedMemBytes > reinterpret_cast<Function*>(function)->shared_limit) return CUDA_ERROR_INVALID_VALUE;
  if (config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ != 1) return CUDA_ERROR_INVALID_VALUE;
  int cooperative = 0, early = 0, cluster = 0;
  for (unsigned index = 0; index < config->numAttrs; ++index) {
    const CUlaunchAttribute& attribute = config->attrs[index];
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) cooperative = attribute.value.cooperative;
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      early = attribute.value.programmaticStreamSerializationAllowed;
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      cluster = attribute.value.clusterDim.x * attribute.value.clusterDim.y * attribute.value.clusterDim.z;
  }
  if (cooperative != 0 && mock_room != 0 && config->gridDimX > static_cast<unsigned>(mock_room))
    return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
  milliseconds += config->gridDimX;
  std::vector<uint64_t> words;
  for (int index = 0; index < mock_words; ++index) words.push_back(*static_cast<uint64_t*>(arguments[index]));
  if (mock_copy_bytes != 0)
    std::memmove(*static_cast<void**>(arguments[1]), *static_cast<void**>(arguments[0]), mock_copy_bytes);
  return note("launch", ",'blocks':", config->gridDimX, ",'threads':", config->blockDimX,
              ",'shared':", config->sharedMemBytes, ",'stream':", number(config->hStream),
              ",'cooperative':", cooperative, ",'early':", early, ",'cluster':", cluster,
              ",'words':", list(words.data(), words.size()));
}

CUresult cuStreamSynchronize(CUstream /*stream*/) {
  return mock_fault != 0 ? static_cast<CUresult>(mock_fault) : note("wait");
}

CUresult cuCtxSynchronize() { return note("wait for all"); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (bytes > 1 << 30) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = number(std::aligned_alloc(256, (bytes + 255) / 256 * 256));
  allocations[*address] = bytes;
  return note("allocate", ",'address':", *address, ",'bytes':", bytes);
}

CUresult cuMemFree(CUdeviceptr address) {
  if (allocations.erase(address) == 0) return CUDA_ERROR_INVALID_VALUE;
  std::free(reinterpret_cast<void*>(address));
  return note("free");
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED || properties->handleTypes != CU_MEM_HANDLE_TYPE_NONE ||
      properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE || properties->location.id != 0 ||
      properties->maxSize != 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *pool = reinterpret_cast<CUmemoryPool>(contexts);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool /*pool*/, CUmemPool_attribute attribute, void* /*value*/) {
  static_assert(static_cast<int>(ours::PoolAttribute::ReleaseThreshold) == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
  return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool /*pool*/, CUstream /*stream*/) {
  return cuMemAlloc(address, bytes);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream /*stream*/) { return cuMemFree(address); }

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream /*stream*/) {
  if (!is_allocated(to, bytes)) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(reinterpret_cast<void*>(to), from, bytes);
  return note("upload", ",'bytes':", bytes);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream /*stream*/) {
  if (!is_allocated(from, bytes)) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(to, reinterpret_cast<void*>(from), bytes);
  return note("download", ",'bytes':", bytes);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice /*device*/) {
  std::snprintf(name, length, "Mock Hopper");
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char /*value*/, size_t bytes, CUstream /*stream*/) {
  milliseconds += 100;
  return is_allocated(to, bytes) ? note("fill", ",'bytes':", bytes) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return cuMemAlloc(reinterpret_cast<CUdeviceptr*>(event), sizeof(double));
}

CUresult cuEventDestroy(CUevent event) { return cuMemFree(number(event)); }

CUresult cuEventRecord(CUevent event, CUstream /*stream*/) {
  *reinterpret_cast<double*>(event) = milliseconds;
  return note("record");
}

// CUDA 13's header renames this, and its driver keeps the name that CUDA 12 has.
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float* elapsed, CUevent start, CUevent end) {
  *elapsed = static_cast<float>(*reinterpret_cast<double*>(end) - *reinterpret_cast<double*>(start));
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/, CUtensorMapFloatOOBfill fill) {
  const unsigned row_bytes = box[0] * (type == CU_TENSOR_MAP_DATA_TYPE_UINT64 ? 8 : 1 << type);
  bool legal = number(map) % 64 == 0 && number(address) % 16 == 0 && row_bytes % 16 == 0 &&
               (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row_bytes <= 16U << swizzle) &&
               interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  for (unsigned axis = 0; axis < rank; ++axis) {
    legal &= extents[axis] > 0 && box[axis] <= 256 && steps[axis] == 1 && (axis == 0 || strides[axis - 1] % 16 == 0);
  }
  if (!legal) return CUDA_ERROR_INVALID_VALUE;
  map->opaque[0] = number(address);
  return note("encode", ",'address':", number(address), ",'extents':", list(extents, rank),
              ",'strides':", list(strides, rank - 1));
}

}  // extern "C"
