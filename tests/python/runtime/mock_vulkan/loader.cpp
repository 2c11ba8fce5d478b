// Stands in for libvulkan. Every call goes to $REAL_LOADER, but no device offers $HIDDEN_EXTENSION, and matrices of
// bytes claim to be $BYTE_DEPTH deep.
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <string_view>

namespace {

struct Extension {
  char name[256];
  uint32_t version;
};

struct MatrixShape {
  int structure;
  void* next;
  uint32_t m, n, k, a_type, b_type, c_type, result_type, saturates, scope;
};

int (*list_shapes)(void* device, uint32_t* count, MatrixShape* shapes);
int (*list_extensions)(void* device, const char* layer, uint32_t* count, Extension* extensions);

const char* setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

int list_deeper_shapes(void* device, uint32_t* count, MatrixShape* shapes) {
  constexpr uint32_t kSignedByte = 3;
  const int result = list_shapes(device, count, shapes);
  for (uint32_t index = 0; shapes != nullptr && index < *count; ++index) {
    if (shapes[index].a_type == kSignedByte) shapes[index].k = std::atoi(setting("BYTE_DEPTH"));
  }
  return result;
}

int list_the_rest(void* device, const char* layer, uint32_t* count, Extension* extensions) {
  const int result = list_extensions(device, layer, count, extensions);
  for (uint32_t index = 0; extensions != nullptr && index < *count; ++index) {
    if (std::string_view(extensions[index].name) == setting("HIDDEN_EXTENSION")) extensions[index] = {};
  }
  return result;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" void* vkGetInstanceProcAddr(void* instance, const char* name) {
  static void* const loader = dlopen(setting("REAL_LOADER"), RTLD_NOW);
  const auto find = reinterpret_cast<decltype(&vkGetInstanceProcAddr)>(dlsym(loader, "vkGetInstanceProcAddr"));
  void* found = find(instance, name);
  if (found != nullptr && *setting("BYTE_DEPTH") != 0 &&
      std::string_view(name) == "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR") {
    list_shapes = reinterpret_cast<decltype(list_shapes)>(found);
    return reinterpret_cast<void*>(list_deeper_shapes);
  }
  if (found == nullptr || std::string_view(name) != "vkEnumerateDeviceExtensionProperties") return found;
  list_extensions = reinterpret_cast<decltype(list_extensions)>(found);
  return reinterpret_cast<void*>(list_the_rest);
}

extern "C" int vkCreateInstance(const void* request, const void* allocator, void* instance) {
  const auto create = reinterpret_cast<decltype(&vkCreateInstance)>(vkGetInstanceProcAddr(nullptr, "vkCreateInstance"));
  return create(request, allocator, instance);
}
// NOLINTEND(readability-identifier-naming)
