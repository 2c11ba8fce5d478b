#include "runtime/hip/hiprtc.h"

#include <algorithm>
#include <filesystem>

#include "runtime/cuda/flags.h"
#include "runtime/hip/libraries.h"
#include "runtime/identity.h"
#include "runtime/streams/rtc.h"
#include "support/error.h"

namespace tegula::hip {
namespace {

const std::string& hiprtc_path() {
  static const std::string& path = *new std::string([] {
    std::string found = find_rocm_library("libhiprtc");
    if (!found.empty()) return found;
    throw UnsupportedError({}, "compiling for HIP needs hiprtc, and libhiprtc.so was not found")
        .hint("install ROCm 6 or later, or PyTorch's build for it, or set ROCM_PATH");
  }());
  return path;
}

const SharedLibrary& hiprtc() {
  static const SharedLibrary& library = *new SharedLibrary(hiprtc_path());
  if (!library) throw UnsupportedError({}, "hiprtc could not be opened: {}", library.failure());
  return library;
}

/// hiprtc ends the process if it is given an architecture that is newer than itself. comgr, the library that does its
/// work, has the list.
void check_architecture(const std::string& architecture) {
  const std::string folder = hiprtc_path().substr(0, hiprtc_path().rfind('/') + 1);
  for (const char* ending : {".3", ".2", ""}) {
    const SharedLibrary comgr(text("{}libamd_comgr.so{}", folder, ending));
    if (!comgr) continue;
    static const auto* const kept_open = new SharedLibrary(comgr);
    size_t count = 0;
    kept_open->get<int (*)(size_t*)>("amd_comgr_get_isa_count")(&count);
    for (size_t index = 0; index < count; ++index) {
      const char* name = "";
      kept_open->get<int (*)(size_t, const char**)>("amd_comgr_get_isa_name")(index, &name);
      if (std::string_view(name).ends_with("-" + architecture)) return;
    }
    throw UnsupportedError({}, "{} is too old to compile for {}", hiprtc_name(), architecture)
        .hint("install a later ROCm, and name its folder in ROCM_PATH");
  }
}

/// A code object describes its kernels in MessagePack. This is the unsigned integer after the first `key`, or 0.
int64_t number_after(std::string_view notes, std::string_view key) {
  constexpr unsigned char kOneByte = 0xcc;  // Smaller values stand for themselves. The next ones mean 2 and 4 bytes.
  const size_t place = notes.find(key);
  if (place == std::string_view::npos || place + key.size() >= notes.size()) return 0;
  const auto first = static_cast<unsigned char>(notes[place + key.size()]);
  if (first < kOneByte || first > kOneByte + 2) return first;
  int64_t value = 0;
  for (const unsigned char byte : notes.substr(place + key.size() + 1, size_t{1} << (first - kOneByte)))
    value = value << 8 | byte;
  return value;
}

/// A kernel's keys are in alphabetical order, so its counts of registers follow its `.symbol`.
void read_notes(const Artifact& artifact, std::string_view code, Report& report) {
  constexpr int kBytesInRegister = 4;
  report.launches.resize(artifact.launches.size());
  for (size_t index = 0; index < artifact.launches.size(); ++index) {
    const std::string symbol = artifact.launches[index].entry + ".kd";
    for (size_t place = code.find(".symbol"); place != std::string_view::npos;
         place = code.find(".symbol", place + 1)) {
      // A string's length takes one byte up to 31, and two after that.
      const std::string_view notes = code.substr(std::min(code.size(), place + (symbol.size() < 32 ? 8 : 9)));
      if (!notes.starts_with(symbol)) continue;
      report.launches[index].registers = static_cast<int>(number_after(notes, ".vgpr_count"));
      report.launches[index].spilled_bytes = kBytesInRegister * number_after(notes, ".vgpr_spill_count");
    }
  }
}

}  // namespace

std::string hiprtc_name() {
  std::error_code unread;
  const std::string file = std::filesystem::canonical(hiprtc_path(), unread).string();
  return unread ? hiprtc_path() : file;
}

std::string hiprtc_identity() { return file_identity(hiprtc_path()); }

std::string compile_code_object(const Artifact& artifact, const std::string& architecture,
                                const std::vector<std::string>& flags, Report& report) {
  const SharedLibrary& library = hiprtc();
  check_architecture(architecture);
  // Vector moves and views pun types.
  // The text puns types, and lanes may shuffle values that they never set. Without the last options, clang takes each
  // path that leaves such a value unset for dead.
  streams::RtcRequest request{"hiprtc",
                              "kernel.hip",
                              {"--offload-arch=" + architecture, "-O3", "-std=c++20", "-fno-strict-aliasing", "-Xclang",
                               "-no-enable-noundef-analysis"},
                              {"GetCode"}};
  std::ranges::copy(cuda::flags_for_host(flags), std::back_inserter(request.options));
  std::string code = streams::run_rtc(library, request, artifact.source, {}, report.compiler_log).front();
  if (code.empty())
    throw Error({}, "hiprtc could not compile `{}` for {}:\n{}", artifact.name, architecture, report.compiler_log);
  read_notes(artifact, code, report);
  return code;
}

}  // namespace tegula::hip
