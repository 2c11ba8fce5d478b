#include "runtime/cuda/nvrtc.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/cuda/compiler_need.h"
#include "runtime/cuda/flags.h"
#include "runtime/cuda/headers.h"
#include "runtime/cuda/lost_negation.h"
#include "runtime/identity.h"
#include "runtime/shared_library.h"
#include "runtime/streams/rtc.h"
#include "support/environment.h"
#include "support/error.h"

namespace tegula::cuda {
namespace {

constexpr std::array kVersions{13, 12};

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

/// The copies of NVRTC that can be seen without opening one, which takes many times as long as a load from the cache.
struct Installed {
  std::vector<std::string> places;  ///< Paths, and names for the loader; the preferred one first.
  std::string identity;
};

Installed find_installed(int newest_version) {
  Installed found;
  std::vector<std::string> last;
  for (const int version : kVersions) {
    if (version > newest_version) continue;
    for (const std::string& prefix : prefixes_for(version)) {
      const std::string place = text("{}libnvrtc.so.{}", prefix, version);
      const std::string path = find_library(place);
      if (!path.empty()) found.identity += file_identity(path);
      // The loader also searches folders that only it knows of.
      if (!path.empty() || prefix.empty()) found.places.push_back(place);
      // Once another copy is open, the loader answers to the name with that one.
      if (!path.empty() && prefix.empty()) last.push_back(path);
    }
  }
  found.places.insert(found.places.end(), last.begin(), last.end());
  return found;
}

class Nvrtc {
 public:
  /// The first that is recent enough for `need`. Libraries stay open until the process ends.
  static const Nvrtc& get(int newest_version, const CompilerNeed& need = {}) {
    Registry& known = registry();
    const std::lock_guard lock(known.mutex);
    std::vector<std::string> names;
    for (const int version : kVersions) {
      if (version <= newest_version) names.push_back(text("libnvrtc.so.{}", version));
    }
    const Nvrtc* best = nullptr;
    for (const std::string& place : known.installed_for(newest_version).places) {
      if (!known.opened.contains(place)) {
        const SharedLibrary library(place);
        if (!library) continue;
        known.opened.emplace(place, std::make_unique<Nvrtc>(library, place.substr(0, place.rfind('/') + 1)));
      }
      const Nvrtc& nvrtc = *known.opened.at(place);
      if (nvrtc.version_ >= need.version) return nvrtc;
      if (best == nullptr || nvrtc.version_ > best->version_) best = &nvrtc;
    }
    const std::string remedy = text("run `pip install --upgrade {}`, or set CUDA_HOME to a CUDA toolkit",
                                    newest_version == 12 ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc");
    if (best == nullptr) {
      throw UnsupportedError({}, "compiling for {} needs NVRTC, and {} was not found{}",
                             need.reason.empty() ? "CUDA" : need.reason, join(names, " or "),
                             names.size() < std::size(kVersions) ? "; the driver is too old for a later one" : "")
          .hint(remedy);
    }
    throw UnsupportedError({}, "{} needs NVRTC {}.{} or later, but the newest that was found is {}", need.reason,
                           need.version[0], need.version[1], best->name())
        .hint(need.version[0] > newest_version ? text("install a driver for CUDA {} first", need.version[0]) : remedy);
  }

  /// Of all the files that `get` chooses from.
  static std::string identity(int newest_version, const std::string& architecture) {
    std::unique_lock lock(registry().mutex);
    const std::string all = registry().installed_for(newest_version).identity;
    lock.unlock();
    return all.empty() ? file_identity(get(newest_version, {.reason = architecture}).path()) : all;
  }

  Nvrtc(const SharedLibrary& library, const std::string& prefix)
      : library_(library),
        version_(version_of(library)),
        // NVRTC asks the loader for this by name, which fails in a folder that the loader does not search.
        builtins_(text("{}libnvrtc-builtins.so.{}.{}", prefix, version_[0], version_[1])) {}

  std::string name() const { return text("{}.{}, {}", version_[0], version_[1], path()); }

  std::string path() const { return library_path(library_.get<void*>("nvrtcVersion")); }

  bool is_at_least(int major, int minor) const { return version_ >= std::array{major, minor}; }

  const SharedLibrary& library() const { return library_; }

 private:
  struct Registry {
    std::mutex mutex;
    std::map<int, Installed> installed;
    std::map<std::string, std::unique_ptr<const Nvrtc>> opened;

    /// They are kept, since opening one changes what the loader finds under its name.
    const Installed& installed_for(int newest_version) {
      Installed& found = installed[std::min(newest_version, kVersions.front())];
      if (found.identity.empty()) found = find_installed(newest_version);
      return found;
    }
  };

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

  SharedLibrary library_;
  std::array<int, 2> version_;
  SharedLibrary builtins_;
};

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

std::string run_nvrtc(const Artifact& artifact, const std::string& architecture, const std::vector<std::string>& flags,
                      const char* getter, Report& report, int cuda_version) {
  const Nvrtc& nvrtc = Nvrtc::get(cuda_version, compiler_need(artifact.source, architecture));
  std::vector<std::string> options{"--gpu-architecture=" + architecture, "--ptxas-options=-v",
                                   "--device-as-default-execution-space"};
  if (nvrtc.is_at_least(12, 4)) options.emplace_back("--minimal");
  // NVRTC's cache starts the driver, which breaks later forks, and a hit has no log.
  if (nvrtc.is_at_least(12, 9)) options.emplace_back("--no-cache");
  std::ranges::copy(flags_for_nvrtc(flags), std::back_inserter(options));
  for (const std::string& folder : toolkit_header_folders(nvrtc.path())) options.push_back("-I" + folder);

  // The first remedy spells the prelude's minima and maxima otherwise. NVRTC may also make them of a user's choices.
  constexpr std::array kRemedies{"-DTG_CHOOSES_EXTREMES", "--ptxas-options=-O0"};
  for (size_t tried = 0;; options.emplace_back(kRemedies.at(tried++))) {
    const auto results = streams::run_rtc(nvrtc.library(), {"nvrtc", "kernel.cu", options, {getter, "GetPTX"}},
                                          artifact.source, standard_headers(), report.compiler_log);
    if (results[0].empty())
      throw Error({}, "NVRTC could not compile `{}` for {}:\n{}", artifact.name, architecture, report.compiler_log);
    if (tried == kRemedies.size()) {
      report.skipped.push_back(
          {{},
           artifact.name,
           "not optimised by ptxas",
           "it would lose a negation in a chain of choices; write T.min or T.max, or use CUDA 13.5"});
    }
    if (tried == kRemedies.size() || nvrtc.is_at_least(13, 5) || !may_lose_negation(results[1])) return results[0];
  }
}

}  // namespace

std::string nvrtc_name(int cuda_version) { return Nvrtc::get(cuda_version).name(); }

std::string nvrtc_identity(int cuda_version, const std::string& architecture) {
  return Nvrtc::identity(cuda_version, architecture);
}

std::string compile_cubin(const Artifact& artifact, const std::string& architecture,
                          const std::vector<std::string>& flags, Report& report, int cuda_version) {
  std::string cubin = run_nvrtc(artifact, architecture, flags, "GetCUBIN", report, cuda_version);
  read_resources(artifact, report);
  return cubin;
}

std::string compile_ptx(const Artifact& artifact, const std::string& architecture,
                        const std::vector<std::string>& flags) {
  Report unused;
  std::string ptx = run_nvrtc(artifact, architecture, flags, "GetPTX", unused, INT_MAX);
  std::erase(ptx, '\0');
  return ptx;
}

}  // namespace tegula::cuda
