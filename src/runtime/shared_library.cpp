#include "runtime/shared_library.h"

#include <dlfcn.h>

#include "support/error.h"

namespace tegula {

std::vector<std::string>& package_folders() {
  static std::vector<std::string> folders;
  return folders;
}

SharedLibrary::SharedLibrary(const std::string& name) : name_(name) {
  if (void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    handle_.reset(handle, dlclose);
  } else {
    const char* reason = dlerror();
    failure_ = reason != nullptr ? reason : name;
  }
}

void* SharedLibrary::address(const std::string& symbol) const {
  return handle_ ? dlsym(handle_.get(), symbol.c_str()) : nullptr;
}

void* SharedLibrary::required_address(const std::string& symbol) const {
  void* found = address(symbol);
  if (found == nullptr) throw UnsupportedError({}, "the library {} has no `{}`", name_, symbol);
  return found;
}

}  // namespace tegula
