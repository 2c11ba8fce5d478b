#include "runtime/identity.h"

#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>
#include <initializer_list>
#include <memory>
#include <sstream>
#include <string_view>

#include "support/environment.h"
#include "support/integers.h"
#include "support/text.h"

#if defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <link.h>
#endif

namespace tegula {
namespace {

#if defined(__APPLE__)

std::string build_id(const void*) { return ""; }
std::string loaded_path(const std::string&) { return ""; }

std::string system_value(const char* name) {
  std::string value(256, '\0');
  size_t size = value.size();
  value.resize(sysctlbyname(name, value.data(), &size, nullptr, 0) == 0 && size > 0 ? size - 1 : 0);
  return value;
}

#else

/// The GNU build ID among the notes of one segment; empty if it is not there.
std::string_view find_build_id(std::string_view notes, int64_t alignment) {
  while (notes.size() >= sizeof(ElfW(Nhdr))) {
    const auto& note = *reinterpret_cast<const ElfW(Nhdr)*>(notes.data());
    const size_t start = round_up(sizeof note + note.n_namesz, alignment);
    if (start + note.n_descsz > notes.size()) break;
    if (note.n_type == NT_GNU_BUILD_ID && notes.substr(sizeof note).starts_with("GNU")) {
      return notes.substr(start, note.n_descsz);
    }
    notes.remove_prefix(std::min<size_t>(round_up(start + note.n_descsz, alignment), notes.size()));
  }
  return {};
}

std::string build_id(const void* address) {
  struct Search {
    uintptr_t address;
    std::string_view id;
  } search{reinterpret_cast<uintptr_t>(address)};
  const auto examine = [](dl_phdr_info* library, size_t, void* state) {
    auto& [wanted, id] = *static_cast<Search*>(state);
    bool holds = false;
    std::string_view found;
    for (int index = 0; index < library->dlpi_phnum; ++index) {
      const auto& segment = library->dlpi_phdr[index];
      const uintptr_t start = library->dlpi_addr + segment.p_vaddr;
      holds |= segment.p_type == PT_LOAD && wanted - start < segment.p_memsz;
      if (segment.p_type != PT_NOTE || !found.empty()) continue;
      const auto* notes = reinterpret_cast<const char*>(start);  // NOLINT(performance-no-int-to-ptr)
      found = find_build_id({notes, segment.p_memsz}, segment.p_align == 8 ? 8 : 4);
    }
    if (holds) id = found;
    return static_cast<int>(holds);
  };
  dl_iterate_phdr(examine, &search);
  return std::string(search.id);
}

/// The file of the library of that name, if the process has it open already.
std::string loaded_path(const std::string& name) {
  const std::unique_ptr<void, int (*)(void*)> handle(dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD), dlclose);
  const link_map* library = nullptr;
  return handle && dlinfo(handle.get(), RTLD_DI_LINKMAP, static_cast<void*>(&library)) == 0 ? library->l_name : "";
}

/// What the system says about the first processor under these labels.
std::string processor_facts(std::initializer_list<std::string_view> labels) {
  std::vector<std::string> facts;
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();) {
    const size_t colon = line.find(": ");
    const std::string label = line.substr(0, line.find_first_of("\t:"));
    if (colon != std::string::npos && std::ranges::count(labels, label) != 0) facts.push_back(line.substr(colon + 2));
  }
  return join(facts, " ");
}

#endif

}  // namespace

std::string file_identity(const std::string& path) {
  struct stat status {};
  std::array<char, PATH_MAX> real{};
  if (stat(path.c_str(), &status) != 0 || realpath(path.c_str(), real.data()) == nullptr) return path;
  return text("{} {} {}", real.data(), status.st_size, nanoseconds_modified(status));
}

std::string library_path(const void* address) {
  Dl_info library{};
  return dladdr(address, &library) != 0 ? library.dli_fname : "";
}

std::string open_library_path(const std::string& name) { return loaded_path(name); }

std::string find_library(const std::string& name) {
  const auto exists = [](const std::string& path) { return access(path.c_str(), R_OK) == 0; };
  if (name.find('/') != std::string::npos) return exists(name) ? name : "";
  if (std::string loaded = loaded_path(name); !loaded.empty()) return loaded;
  std::istringstream folders(environment("LD_LIBRARY_PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (std::string path = text("{}/{}", folder.empty() ? "." : folder, name); exists(path)) return path;
  }
  // The loader's index ends in a table of paths, each closed by a zero.
  std::ifstream index("/etc/ld.so.cache", std::ios::binary);
  const std::string ending = "/" + name;
  for (std::string path; std::getline(index, path, '\0');) {
    if (path.starts_with('/') && path.ends_with(ending) && exists(path)) return path;
  }
  return "";
}

std::string library_identity(const void* address) {
  const std::string id = build_id(address);
  return id.empty() ? file_identity(library_path(address)) : id;
}

constexpr int64_t kNanoseconds = 1'000'000'000;

#if defined(__APPLE__)

int64_t nanoseconds_modified(const struct stat& status) {
  return status.st_mtimespec.tv_sec * kNanoseconds + status.st_mtimespec.tv_nsec;
}
std::string processor_name() { return system_value("machdep.cpu.brand_string"); }
std::string processor_features() { return processor_name(); }
std::string instruction_sets() { return processor_name(); }

#else

int64_t nanoseconds_modified(const struct stat& status) {
  return status.st_mtim.tv_sec * kNanoseconds + status.st_mtim.tv_nsec;
}
std::string processor_name() { return processor_facts({"model name", "CPU implementer", "CPU part"}); }
std::string processor_features() {
  return processor_facts(
      {"vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features", "isa"});
}
std::string instruction_sets() { return processor_facts({"flags", "Features", "isa"}); }

#endif

}  // namespace tegula
