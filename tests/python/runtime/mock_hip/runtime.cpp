// A stand-in for libamdhip64.so and libhiprtc.so, with a gfx942 and a gfx1201. Device memory is the host's, a code
// object is its options and its source, and every kernel copies its first argument to its second.
//
// It needs no header of AMD's. against_headers.cpp holds these signatures and numbers against them.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sstream>
#include <string>

namespace mock {

enum Code : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kNoBinaryForGpu = 209,
  kNotFound = 500,
  kIllegalAddress = 700,
  kCooperativeLaunchTooLarge = 720,
};
constexpr int kCompilationFailed = 6;
constexpr int kProcessorsAttribute = 63, kSharedBytesAttribute = 74;
constexpr size_t kPropertiesBytes = 1472, kArchitectureOffset = 1160;
constexpr int kProcessors = 4, kSharedBytes = 64 << 10;

struct Program {
  std::string source, code, log;
};

thread_local int current = 0;
thread_local int last_error = 0;  ///< As in ROCm 7, it stays until it is read.
std::map<uintptr_t, size_t> allocations;
std::string events;
double milliseconds = 0;  ///< The device's clock. A launch takes one for each block.

int fail(int error) { return last_error = error; }

uintptr_t number(const void* handle) { return reinterpret_cast<uintptr_t>(handle); }

/// Notes a call as a Python dict, whose other items are `fields`.
template <class... Fields>
int note(const char* call, const Fields&... fields) {
  std::ostringstream line;
  line << "{'call':'" << call << "','device':" << current;
  ((line << fields), ...);
  events += line.str() + "},";
  return kSuccess;
}

bool holds(const void* address, size_t bytes) {
  auto block = allocations.upper_bound(number(address));
  return block != allocations.begin() && (--block, number(address) + bytes <= block->first + block->second);
}

std::string architecture_of(int device) {
  const char* chosen = std::getenv("MOCK_HIP_ARCHITECTURE");
  return chosen != nullptr ? chosen : device == 0 ? "gfx942:sramecc+:xnack-" : "gfx1201";
}

int start_error() {
  const char* chosen = std::getenv("MOCK_HIP_START");
  return chosen != nullptr ? fail(std::atoi(chosen)) : kSuccess;
}

}  // namespace mock

using namespace mock;

extern "C" {

// Set by the tests.
int mock_words = 0;       ///< How many arguments of a launch to note.
int mock_copy_bytes = 0;  ///< How much a kernel copies.
int mock_refusal = 0;     ///< What launching returns,
int mock_fault = 0;       ///< and what waiting does.

const char* mock_take_events() {
  static std::string taken;
  taken = "[" + events + "]";
  events.clear();
  return taken.c_str();
}

int mock_live_allocations() { return allocations.size(); }

}  // extern "C"

static int launch(bool cooperative, void* function, unsigned blocks, unsigned threads, unsigned others, unsigned shared,
                  void* stream, void** arguments) {
  if (mock_refusal != 0) return fail(mock_refusal);
  if (*static_cast<int*>(function) != current) return fail(kInvalidDevice);
  if (others != 1 || shared > kSharedBytes || uint64_t{blocks} * threads >> 32 != 0) return fail(kInvalidValue);
  if (cooperative && blocks > 2 * kProcessors) return fail(kCooperativeLaunchTooLarge);
  milliseconds += blocks;
  std::string words;
  for (int index = 0; index < mock_words; ++index)
    words += std::to_string(*static_cast<uint64_t*>(arguments[index])) + ",";
  if (mock_copy_bytes != 0)
    std::memmove(*static_cast<void**>(arguments[1]), *static_cast<void**>(arguments[0]), mock_copy_bytes);
  return note("launch", ",'blocks':", blocks, ",'threads':", threads, ",'stream':", number(stream),
              ",'cooperative':", cooperative, ",'words':[", words, "]");
}

// against_headers.cpp puts the functions in a namespace, beside AMD's declarations.
#ifndef MOCK_FUNCTIONS
#define MOCK_FUNCTIONS extern "C"
#endif
MOCK_FUNCTIONS {
  int hipInit(unsigned /*flags*/) { return start_error(); }

  int hipGetDeviceCount(int* count) {
    *count = start_error() == kSuccess ? 2 : 0;
    return start_error();
  }

  int hipGetLastError() {
    const int error = last_error;
    last_error = kSuccess;
    return error;
  }

  int hipDrvGetErrorName(int error, const char** name) {
    *name = error == kIllegalAddress ? "hipErrorIllegalAddress" : "hipErrorOther";
    return kSuccess;
  }

  int hipDrvGetErrorString(int /*error*/, const char** text) {
    *text = "the mock refused";
    return kSuccess;
  }

  int hipDeviceGet(int* device, int ordinal) {
    *device = ordinal;
    return kSuccess;
  }

  int hipDeviceGetName(char* name, int length, int device) {
    std::snprintf(name, length, "Mock %s", device == 0 ? "Instinct" : "Radeon");
    return kSuccess;
  }

  int hipDeviceGetAttribute(int* value, int attribute, int /*device*/) {
    if (attribute != kProcessorsAttribute && attribute != kSharedBytesAttribute) return fail(kInvalidValue);
    *value = attribute == kProcessorsAttribute ? kProcessors : kSharedBytes;
    return kSuccess;
  }

  int hipGetDevicePropertiesR0600(void* properties, int device) {
    std::memset(properties, 'x', kPropertiesBytes);
    std::strcpy(static_cast<char*>(properties) + kArchitectureOffset, architecture_of(device).c_str());
    return kSuccess;
  }

  int hipGetDevice(int* device) {
    *device = current;
    return kSuccess;
  }

  int hipSetDevice(int device) {
    if (device < 0 || device > 1) return fail(kInvalidDevice);
    current = device;
    return kSuccess;
  }

  /// The module is the image itself, which must therefore last.
  int hipModuleLoadData(void** module, const void* image) {
    const char* code = static_cast<const char*>(image);
    const std::string own = architecture_of(current);
    if (std::strncmp(code, "\177ELF", 4) != 0) return fail(kInvalidImage);
    if (!std::strstr(code, ("--offload-arch=" + own.substr(0, own.find(':')) + " ").c_str()))
      return fail(kNoBinaryForGpu);
    *module = const_cast<void*>(image);
    return note("load");
  }

  int hipModuleGetFunction(void** function, void* module, const char* name) {
    static int devices[] = {0, 1};
    if (!std::strstr(static_cast<char*>(module), (std::string(name) + "(").c_str())) return fail(kNotFound);
    *function = &devices[current];
    return kSuccess;
  }

  int hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void* /*function*/, int /*threads*/,
                                                         size_t shared) {
    *blocks = 2 * shared > kSharedBytes ? 1 : 2;
    return kSuccess;
  }

  int hipModuleLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                            unsigned threads_z, unsigned shared, void* stream, void** arguments, void** extra) {
    if (extra != nullptr) return fail(kInvalidValue);
    return launch(false, function, x, threads, y * z * threads_y * threads_z, shared, stream, arguments);
  }

  int hipModuleLaunchCooperativeKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                       unsigned threads_y, unsigned threads_z, unsigned shared, void* stream,
                                       void** arguments) {
    return launch(true, function, x, threads, y * z * threads_y * threads_z, shared, stream, arguments);
  }

  int hipStreamSynchronize(void* stream) {
    return mock_fault != 0 ? fail(mock_fault) : note("wait", ",'stream':", number(stream));
  }

  int hipDeviceSynchronize() { return note("wait for all"); }

  int hipMalloc(void** address, size_t bytes) {
    if (bytes > 1 << 30) return fail(kOutOfMemory);
    *address = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
    allocations[number(*address)] = bytes;
    return note("allocate", ",'address':", number(*address), ",'bytes':", bytes);
  }

  int hipFree(void* address) {
    if (allocations.erase(number(address)) == 0) return fail(kInvalidValue);
    std::free(address);
    return note("free");
  }

  int hipMemcpyHtoDAsync(void* to, const void* from, size_t bytes, void* /*stream*/) {
    if (!holds(to, bytes)) return fail(kInvalidValue);
    std::memcpy(to, from, bytes);
    return note("upload", ",'bytes':", bytes);
  }

  int hipMemcpyDtoHAsync(void* to, void* from, size_t bytes, void* /*stream*/) {
    if (!holds(from, bytes)) return fail(kInvalidValue);
    std::memcpy(to, from, bytes);
    return note("download", ",'bytes':", bytes);
  }

  int hipMemsetD8Async(void* to, unsigned char /*value*/, size_t bytes, void* /*stream*/) {
    milliseconds += 100;
    return holds(to, bytes) ? note("fill") : fail(kInvalidValue);
  }

  int hipEventCreateWithFlags(void** event, unsigned /*flags*/) { return hipMalloc(event, sizeof(double)); }

  int hipEventDestroy(void* event) { return hipFree(event); }

  int hipEventRecord(void* event, void* stream) {
    *static_cast<double*>(event) = milliseconds;
    return note("record", ",'stream':", number(stream));
  }

  int hipEventElapsedTime(float* elapsed, void* start, void* end) {
    *elapsed = static_cast<float>(*static_cast<double*>(end) - *static_cast<double*>(start));
    return kSuccess;
  }

  int hiprtcCreateProgram(Program * *program, const char* source, const char*, int, const char**, const char**) {
    *program = new Program{source, "\177ELF", ""};
    return kSuccess;
  }

  int hiprtcDestroyProgram(Program * *program) {
    delete *program;
    return kSuccess;
  }

  int hiprtcCompileProgram(Program * program, int count, const char** options) {
    for (int index = 0; index < count; ++index) program->log += std::string(options[index]) + " ";
    program->code += program->log + program->source;
    note("compile");
    return program->log.find("--no-such-flag") == std::string::npos ? kSuccess : kCompilationFailed;
  }

  int hiprtcGetProgramLogSize(Program * program, size_t * size) { return *size = program->log.size(), kSuccess; }
  int hiprtcGetProgramLog(Program * program, char* log) { return program->log.copy(log, std::string::npos), kSuccess; }
  int hiprtcGetCodeSize(Program * program, size_t * size) { return *size = program->code.size(), kSuccess; }
  int hiprtcGetCode(Program * program, char* code) { return program->code.copy(code, std::string::npos), kSuccess; }
}
