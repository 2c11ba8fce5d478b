#include "runtime/cuda/nvrtc.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/cuda/headers.h"
#include "runtime/identity.h"
#include "runtime/shared_library.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/interrupt.h"

namespace tegula::cuda {
namespace {

constexpr std::array kVersions{13, 12};

std::vector<std::string>& package_folders() {
  static std::vector<std::string> folders;
  return folders;
}

/// Where to look for a version of NVRTC. The empty prefix leaves the search to the system's loader.
std::vector<std::string> prefixes_for(int version) {
  std::vector<std::string> prefixes;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    const std::string toolkit = environment(variable);
    // conda's and pip's folders have `lib` where a toolkit has `lib64`.
    if (!toolkit.empty()) prefixes.insert(prefixes.end(), {toolkit + "/lib64/", toolkit + "/lib/"});
  }
  prefixes.emplace_back("");
  for (const std::string& folder : package_folders()) {
    prefixes.push_back(text("{}/nvidia/cu{}/lib/", folder, version));
    prefixes.push_back(folder + "/nvidia/cuda_nvrtc/lib/");
  }
  prefixes.emplace_back("/usr/local/cuda/lib64/");
  return prefixes;
}

/// Carries an interrupt's exception round NVRTC, whose threads ask `should_cancel` as it works.
struct Interruption {
  std::atomic<bool> happened = false;
  std::exception_ptr reason;

  static int should_cancel(void* payload, void* /*reserved*/) {
    auto& self = *static_cast<Interruption*>(payload);
    try {
      if (!self.happened) allow_interrupt();
    } catch (...) {
      if (!self.happened.exchange(true)) self.reason = std::current_exception();
    }
    return self.happened ? 1 : 0;
  }
};

class Nvrtc {
 public:
  /// Libraries stay open until the process ends.
  static const Nvrtc& get(int newest_version) {
    auto& [mutex, opened] = registry();
    const std::lock_guard lock(mutex);
    std::vector<std::string> names;
    for (const int version : kVersions) {
      if (version > newest_version) continue;
      if (opened.contains(version)) return opened.at(version);
      names.push_back(text("libnvrtc.so.{}", version));
      for (const std::string& prefix : prefixes_for(version)) {
        const SharedLibrary library(prefix + names.back());
        if (library) return opened.try_emplace(version, library, prefix).first->second;
      }
    }
    throw UnsupportedError({}, "compiling for CUDA needs NVRTC, and {} was not found", join(names, " or "))
        .hint(text("run `pip install {}`, or set CUDA_HOME to a CUDA toolkit",
                   newest_version == 12 ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc"));
  }

  /// Of the file that `get` has opened, or would open: opening it takes many times as long as a load from the cache.
  static std::string identity(int newest_version) {
    auto& [mutex, opened] = registry();
    std::unique_lock lock(mutex);
    for (const int version : kVersions) {
      if (version > newest_version) continue;
      if (opened.contains(version)) return opened.at(version).identity_;
      for (const std::string& prefix : prefixes_for(version)) {
        const std::string path = find_library(text("{}libnvrtc.so.{}", prefix, version));
        if (!path.empty()) return file_identity(path);
      }
    }
    lock.unlock();
    return get(newest_version).identity_;
  }

  Nvrtc(const SharedLibrary& library, const std::string& prefix)
      : library_(library),
        identity_(file_identity(library_path(library.get<void*>("nvrtcVersion")))),
        version_(version_of(library)),
        // NVRTC asks the loader for this by name, which fails in a folder that the loader does not search.
        builtins_(text("{}libnvrtc-builtins.so.{}.{}", prefix, version_[0], version_[1])) {}

  std::string name() const { return text("{}.{}, {}", version_[0], version_[1], path()); }

  std::string path() const { return library_path(library_.get<void*>("nvrtcVersion")); }

  bool is_at_least(int major, int minor) const { return version_ >= std::array{major, minor}; }

  /// The cubin, or nothing if the text was refused.
  std::string compile(const std::string& source, const std::vector<std::string>& options, std::string& log) const {
    using Create = int (*)(Program*, const char*, const char*, int, const char* const*, const char* const*);
    const auto destroy = library_.get<int (*)(Program*)>("nvrtcDestroyProgram");
    Program program = nullptr;
    std::vector<const char*> names, texts;
    for (const auto& [name, contents] : standard_headers()) {
      names.push_back(name.c_str());
      texts.push_back(contents.c_str());
    }
    if (library_.get<Create>("nvrtcCreateProgram")(&program, source.c_str(), "kernel.cu",
                                                   static_cast<int>(names.size()), texts.data(), names.data()) != 0) {
      throw Error({}, "NVRTC could not create a program");
    }
    const std::unique_ptr<Program, int (*)(Program*)> owner(&program, destroy);

    Interruption interruption;
    using SetCallback = int (*)(Program, int (*)(void*, void*), void*);
    if (const auto set_callback = library_.find<SetCallback>("nvrtcSetFlowCallback")) {
      set_callback(program, Interruption::should_cancel, &interruption);
    }

    std::vector<const char*> pointers;
    pointers.reserve(options.size());
    for (const std::string& option : options) pointers.push_back(option.c_str());
    const int failure = library_.get<int (*)(Program, int, const char* const*)>("nvrtcCompileProgram")(
        program, static_cast<int>(pointers.size()), pointers.data());
    if (interruption.happened) std::rethrow_exception(interruption.reason);
    log = output(program, "nvrtcGetProgramLog");
    std::erase(log, '\0');
    return failure == 0 ? output(program, "nvrtcGetCUBIN") : "";
  }

 private:
  using Program = void*;
  using Registry = std::pair<std::mutex, std::map<int, Nvrtc>>;

  static Registry& registry() {
    static auto& all = *new Registry;
    return all;
  }

  static std::array<int, 2> version_of(const SharedLibrary& library) {
    int major = 0;
    int minor = 0;
    library.get<int (*)(int*, int*)>("nvrtcVersion")(&major, &minor);
    return {major, minor};
  }

  std::string output(Program program, const std::string& getter) const {
    size_t size = 0;
    if (library_.get<int (*)(Program, size_t*)>(getter + "Size")(program, &size) != 0) return "";
    std::string bytes(size, '\0');
    return library_.get<int (*)(Program, char*)>(getter)(program, bytes.data()) == 0 ? bytes : "";
  }

  SharedLibrary library_;
  std::string identity_;
  std::array<int, 2> version_;
  SharedLibrary builtins_;
};

/// Flags of nvcc that NVRTC refuses and has no need of: it always optimises, and all its code is device code.
bool is_for_nvcc(std::string_view flag) {
  return (flag.size() == 3 && flag.starts_with("-O")) || flag.starts_with("--expt-");
}

/// The number before the first `unit` in the log, as in "168 registers"; 0 if there is none.
int64_t number_before(std::string_view log, std::string_view unit) {
  const size_t end = log.find(unit);
  if (end == std::string_view::npos || end == 0) return 0;
  const size_t start = log.find_last_not_of("0123456789", end - 1) + 1;
  return std::strtoll(std::string(log.substr(start, end - start)).c_str(), nullptr, 10);
}

void read_resources(const Artifact& artifact, Report& report) {
  const std::string_view log = report.compiler_log;
  report.launches.resize(artifact.launches.size());
  for (size_t index = 0; index < artifact.launches.size(); ++index) {
    const size_t start = log.find(text("Function properties for {}\n", artifact.launches[index].entry));
    if (start == std::string_view::npos) continue;
    report.launches[index].spilled_bytes = number_before(log.substr(start), " bytes spill stores");
    report.launches[index].registers = static_cast<int>(number_before(log.substr(start), " registers"));
  }
}

}  // namespace

void set_package_folders(std::vector<std::string> folders) { package_folders() = std::move(folders); }

std::string nvrtc_name(int cuda_version) { return Nvrtc::get(cuda_version).name(); }

std::string nvrtc_identity(int cuda_version) { return Nvrtc::identity(cuda_version); }

std::string compile_cubin(const Artifact& artifact, const std::string& architecture,
                          const std::vector<std::string>& flags, Report& report, int cuda_version) {
  const Nvrtc& nvrtc = Nvrtc::get(cuda_version);
  std::vector<std::string> options{"--gpu-architecture=" + architecture, "--ptxas-options=-v",
                                   "--device-as-default-execution-space"};
  if (nvrtc.is_at_least(12, 4)) options.emplace_back("--minimal");
  // NVRTC's cache starts the driver, which breaks later forks, and a hit has no log.
  if (nvrtc.is_at_least(12, 9)) options.emplace_back("--no-cache");
  std::remove_copy_if(flags.begin(), flags.end(), std::back_inserter(options), is_for_nvcc);
  for (const std::string& folder : toolkit_header_folders(nvrtc.path())) options.push_back("-I" + folder);

  std::string cubin = nvrtc.compile(artifact.source, options, report.compiler_log);
  if (cubin.empty())
    throw Error({}, "NVRTC could not compile `{}` for {}:\n{}", artifact.name, architecture, report.compiler_log);
  read_resources(artifact, report);
  return cubin;
}

}  // namespace tegula::cuda
