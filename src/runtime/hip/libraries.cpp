#include "runtime/hip/libraries.h"

#include <array>
#include <vector>

#include "runtime/identity.h"
#include "runtime/shared_library.h"
#include "support/environment.h"
#include "support/text.h"

namespace tegula::hip {

// A stream of one copy of HIP means nothing to another. So the copy that the process has open comes first, and then the
// one that PyTorch would open if it were imported later.
std::string find_rocm_library(std::string_view stem) {
  const std::array names{text("{}.so.7", stem), text("{}.so.6", stem), text("{}.so", stem)};
  for (const std::string& name : names) {
    if (std::string path = open_library_path(name); !path.empty()) return path;
  }
  std::vector<std::string> prefixes;
  for (const std::string& folder : package_folders())
    prefixes.insert(prefixes.end(), {folder + "/torch/lib/", folder + "/_rocm_sdk_core/lib/"});
  if (const std::string home = environment("ROCM_PATH"); !home.empty()) prefixes.push_back(home + "/lib/");
  prefixes.insert(prefixes.end(), {"", "/opt/rocm/lib/"});
  for (const std::string& prefix : prefixes) {
    for (const std::string& name : names) {
      if (std::string path = find_library(prefix + name); !path.empty()) return path;
    }
  }
  return "";
}

}  // namespace tegula::hip
