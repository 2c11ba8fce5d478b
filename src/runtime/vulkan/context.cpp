// Finds the loader, chooses a device, asks what it can do and opens it.
#define GLAD_VULKAN_IMPLEMENTATION
#include "runtime/vulkan/context.h"

#include <algorithm>
#include <spirv/unified1/spirv.hpp11>
#include <utility>

#include "runtime/shared_library.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/shader_interface.h"

namespace tegula::vulkan {
namespace {

/// VK_KHR_shader_bfloat16, which is younger than the registry that the header comes from.
constexpr int32_t kBfloat16Enumerant = 1000141000;
struct Bfloat16Features {
  int32_t structure = kBfloat16Enumerant;
  void* pNext = nullptr;  // NOLINT(readability-identifier-naming)
  VkBool32 type = 0, dot_product = 0, cooperative_matrix = 0;
};

#ifdef __APPLE__
constexpr const char* kLoaderName = "libvulkan.1.dylib";
#else
constexpr const char* kLoaderName = "libvulkan.so.1";
#endif

/// The loader hides a driver that implements only part of Vulkan, as MoltenVK does, unless it is given this extension
/// and flag.
constexpr const char* kPortabilityEnumeration = "VK_KHR_portability_enumeration";
constexpr VkInstanceCreateFlags kEnumeratePortability = 1;
/// Such a device has this extension, which must be enabled.
constexpr const char* kPortabilitySubset = "VK_KHR_portability_subset";

struct Instance {
  SharedLibrary loader{kLoaderName};
  PFN_vkGetInstanceProcAddr find = nullptr;
  VkInstance handle = nullptr;

  /// The functions that exist before a device is chosen, or with one.
  GladVulkanContext functions(VkPhysicalDevice device) {
    GladVulkanContext api{};
    const auto load = [](void* self, const char* name) -> GLADapiproc {
      const auto& instance = *static_cast<Instance*>(self);
      const PFN_vkVoidFunction found = instance.find(instance.handle, name);
      return found != nullptr ? found : instance.find(nullptr, name);
    };
    gladLoadVulkanContextUserPtr(&api, device, load, this);
    return api;
  }
};

/// What a Vulkan function lists when it is called twice. Each entry starts as `blank`.
template <class Entry, class List>
std::vector<Entry> listed(const List& list, const Entry& blank = {}) {
  uint32_t count = 0;
  list(&count, nullptr);
  std::vector<Entry> entries(count, blank);
  list(&count, entries.data());
  entries.resize(count);
  return entries;
}

bool offers(const std::vector<VkExtensionProperties>& extensions, std::string_view name) {
  return std::ranges::any_of(extensions, [&](const VkExtensionProperties& one) { return name == one.extensionName; });
}

[[noreturn]] void refuse(const std::string& reason) {
  throw UnsupportedError({}, "{}", reason).hint("install a Vulkan 1.3 driver; Mesa's lavapipe needs no GPU");
}

void open_instance(Instance& instance) {
  if (!instance.loader) refuse(text("the Vulkan loader cannot be opened ({})", instance.loader.failure()));
  instance.find = instance.loader.get<PFN_vkGetInstanceProcAddr>("vkGetInstanceProcAddr");
  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "tegula", .apiVersion = VK_API_VERSION_1_3};
  const auto list = reinterpret_cast<PFN_vkEnumerateInstanceExtensionProperties>(
      instance.find(nullptr, "vkEnumerateInstanceExtensionProperties"));
  const bool portable =
      offers(listed<VkExtensionProperties>([&](auto... to) { list(nullptr, to...); }), kPortabilityEnumeration);
  const VkInstanceCreateInfo request{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                     .flags = portable ? kEnumeratePortability : 0,
                                     .pApplicationInfo = &application,
                                     .enabledExtensionCount = portable ? 1U : 0U,
                                     .ppEnabledExtensionNames = &kPortabilityEnumeration};
  const VkResult result =
      instance.loader.get<PFN_vkCreateInstance>("vkCreateInstance")(&request, nullptr, &instance.handle);
  if (result != VK_SUCCESS) refuse(text("the Vulkan loader found no driver (VkResult {})", static_cast<int>(result)));
}

/// The device that $TEGULA_VULKAN_DEVICE names by its index or a part of its name, else the most capable kind.
VkPhysicalDevice choose_device(Instance& instance) {
  const GladVulkanContext api = instance.functions(nullptr);
  const std::string wanted = environment("TEGULA_VULKAN_DEVICE");
  const bool by_index = wanted.find_first_not_of("0123456789") == std::string::npos && wanted.size() == 1;
  VkPhysicalDevice best = nullptr;
  int best_rank = -1;
  std::vector<std::string> names;
  for (VkPhysicalDevice device :
       listed<VkPhysicalDevice>([&](auto... to) { api.EnumeratePhysicalDevices(instance.handle, to...); })) {
    VkPhysicalDeviceProperties properties{};
    api.GetPhysicalDeviceProperties(device, &properties);
    const std::string name = properties.deviceName;
    const bool matches = by_index ? wanted == std::to_string(names.size()) : name.find(wanted) != std::string::npos;
    const bool is_recent = properties.apiVersion >= VK_API_VERSION_1_3;
    names.push_back(text("{}: {}{}", names.size(), name, is_recent ? "" : " (older than Vulkan 1.3)"));
    const int rank = properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 2
                     : properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU        ? 0
                                                                                   : 1;
    if (!matches || !is_recent || rank <= best_rank) continue;
    best = device;
    best_rank = rank;
  }
  if (best != nullptr) return best;
  if (names.empty()) refuse("there is no Vulkan device");
  throw UnsupportedError({}, "no Vulkan 1.3 device{} is among {}",
                         wanted.empty() ? "" : text(" that matches TEGULA_VULKAN_DEVICE={}", wanted), join(names));
}

std::optional<DType> type_of(VkComponentTypeKHR component) {
  switch (static_cast<int32_t>(component)) {
    case VK_COMPONENT_TYPE_FLOAT16_KHR: return DType::Float16;
    case VK_COMPONENT_TYPE_FLOAT32_KHR: return DType::Float32;
    case VK_COMPONENT_TYPE_SINT8_KHR: return DType::Int8;
    case VK_COMPONENT_TYPE_UINT8_KHR: return DType::UInt8;
    case VK_COMPONENT_TYPE_SINT32_KHR: return DType::Int32;
    case kBfloat16Enumerant: return DType::BFloat16;
    default: return std::nullopt;
  }
}

/// The device's features, as one chain that is first queried and then enabled.
class Features {
 public:
  Features(const GladVulkanContext& api, VkPhysicalDevice device) {
    const auto offered = listed<VkExtensionProperties>(
        [&](auto... to) { api.EnumerateDeviceExtensionProperties(device, nullptr, to...); });
    const auto chain = [&](auto& features, const char* extension) {
      if (extension != nullptr && !offers(offered, extension)) return;
      if (extension != nullptr) extensions.push_back(extension);
      features.pNext = std::exchange(core.pNext, &features);
    };
    chain(v11, nullptr);
    chain(v12, nullptr);
    chain(v13, nullptr);
    chain(khr, "VK_KHR_cooperative_matrix");
    chain(nv, "VK_NV_cooperative_matrix");
    chain(atomics, "VK_EXT_shader_atomic_float");
    chain(shared, "VK_KHR_workgroup_memory_explicit_layout");
    chain(bfloat16, "VK_KHR_shader_bfloat16");
    if (offers(offered, kPortabilitySubset)) extensions.push_back(kPortabilitySubset);
    api.GetPhysicalDeviceFeatures2(device, &core);
    // Kernels guard their own accesses.
    core.features.robustBufferAccess = v13.robustImageAccess = VK_FALSE;
    khr.cooperativeMatrixRobustBufferAccess = nv.cooperativeMatrixRobustBufferAccess = VK_FALSE;
    v12.bufferDeviceAddressCaptureReplay = VK_FALSE;
  }
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  bool adds_floats() const { return atomics.shaderBufferFloat32AtomicAdd && atomics.shaderSharedFloat32AtomicAdd; }

  std::map<uint32_t, std::string> missing(VkSubgroupFeatureFlags subgroups) const {
    using enum spv::Capability;
    std::map<uint32_t, std::string> names;
    const auto needs = [&](spv::Capability capability, bool present, const char* feature) {
      if (!present) names[static_cast<uint32_t>(capability)] = feature;
    };
    needs(Float16, v12.shaderFloat16, "shaderFloat16");
    needs(Float64, core.features.shaderFloat64, "shaderFloat64");
    needs(Int8, v12.shaderInt8, "shaderInt8");
    needs(Int16, core.features.shaderInt16, "shaderInt16");
    needs(Int64, core.features.shaderInt64, "shaderInt64");
    needs(Int64Atomics, v12.shaderBufferInt64Atomics && v12.shaderSharedInt64Atomics, "64-bit atomics");
    needs(AtomicFloat32AddEXT, adds_floats(), "VK_EXT_shader_atomic_float");
    needs(StorageBuffer8BitAccess, v12.storageBuffer8BitAccess, "storageBuffer8BitAccess");
    needs(StorageBuffer16BitAccess, v11.storageBuffer16BitAccess, "storageBuffer16BitAccess");
    needs(WorkgroupMemoryExplicitLayoutKHR, shared.workgroupMemoryExplicitLayout,
          "VK_KHR_workgroup_memory_explicit_layout");
    needs(WorkgroupMemoryExplicitLayout8BitAccessKHR, shared.workgroupMemoryExplicitLayout8BitAccess,
          "workgroupMemoryExplicitLayout8BitAccess");
    needs(WorkgroupMemoryExplicitLayout16BitAccessKHR, shared.workgroupMemoryExplicitLayout16BitAccess,
          "workgroupMemoryExplicitLayout16BitAccess");
    needs(GroupNonUniformShuffle, (subgroups & VK_SUBGROUP_FEATURE_SHUFFLE_BIT) != 0, "subgroup shuffles");
    needs(GroupNonUniformBallot, (subgroups & VK_SUBGROUP_FEATURE_BALLOT_BIT) != 0, "subgroup ballots");
    return names;
  }

  VkPhysicalDeviceFeatures2 core{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR khr{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
  VkPhysicalDeviceCooperativeMatrixFeaturesNV nv{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_NV};
  VkPhysicalDeviceShaderAtomicFloatFeaturesEXT atomics{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_ATOMIC_FLOAT_FEATURES_EXT};
  VkPhysicalDeviceWorkgroupMemoryExplicitLayoutFeaturesKHR shared{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_WORKGROUP_MEMORY_EXPLICIT_LAYOUT_FEATURES_KHR};
  Bfloat16Features bfloat16;
  std::vector<const char*> extensions;
};

std::vector<MatrixShape> matrix_shapes(const GladVulkanContext& api, VkPhysicalDevice device,
                                       const Features& features) {
  std::vector<MatrixShape> shapes;
  const auto add = [&](MatrixUnit::Family family, const auto& row, VkComponentTypeKHR result) {
    const auto a = type_of(row.AType), b = type_of(row.BType), c = type_of(row.CType);
    if (!a || !c || a != b || row.CType != result || row.scope != VK_SCOPE_SUBGROUP_KHR) return;
    if (a == DType::BFloat16 && !features.bfloat16.cooperative_matrix) return;
    shapes.push_back(
        {family, static_cast<int>(row.MSize), static_cast<int>(row.NSize), static_cast<int>(row.KSize), {*a, *a, *c}});
  };
  if (features.khr.cooperativeMatrix) {
    const auto list = [&](auto... to) { api.GetPhysicalDeviceCooperativeMatrixPropertiesKHR(device, to...); };
    for (const auto& row :
         listed<VkCooperativeMatrixPropertiesKHR>(list, {VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR})) {
      if (!row.saturatingAccumulation) add(MatrixUnit::Family::CooperativeKhr, row, row.ResultType);
    }
  }
  if (features.nv.cooperativeMatrix) {
    const auto list = [&](auto... to) { api.GetPhysicalDeviceCooperativeMatrixPropertiesNV(device, to...); };
    for (const auto& row :
         listed<VkCooperativeMatrixPropertiesNV>(list, {VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_NV})) {
      add(MatrixUnit::Family::CooperativeNv, row, row.DType);
    }
  }
  return shapes;
}

std::vector<Context::FloatMode> float_modes(const VkPhysicalDeviceVulkan12Properties& device) {
  std::vector<Context::FloatMode> modes;
  const auto add = [&](auto capability, auto mode, VkShaderFloatControlsIndependence independence, bool half,
                       bool single, bool full) {
    if (independence != VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL) half = full = half && full;
    if (independence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE) half = single = full = half && single;
    for (const auto& [offered, bits] : {std::pair(half, 16U), {single, 32U}, {full, 64U}}) {
      if (offered) modes.push_back({static_cast<uint32_t>(capability), static_cast<uint32_t>(mode), bits});
    }
  };
  using Mode = spv::ExecutionMode;
  add(spv::Capability::SignedZeroInfNanPreserve, Mode::SignedZeroInfNanPreserve,
      VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL, device.shaderSignedZeroInfNanPreserveFloat16,
      device.shaderSignedZeroInfNanPreserveFloat32, device.shaderSignedZeroInfNanPreserveFloat64);
  add(spv::Capability::RoundingModeRTE, Mode::RoundingModeRTE, device.roundingModeIndependence,
      device.shaderRoundingModeRTEFloat16, device.shaderRoundingModeRTEFloat32, device.shaderRoundingModeRTEFloat64);
  // No module asks to keep Float32's subnormals.
  add(spv::Capability::DenormPreserve, Mode::DenormPreserve, device.denormBehaviorIndependence,
      device.shaderDenormPreserveFloat16, false, device.shaderDenormPreserveFloat64);
  return modes;
}

void describe(Context& context, VkPhysicalDevice device, const Features& features) {
  constexpr uint32_t kWarp = 32;
  VkPhysicalDeviceVulkan11Properties v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
  VkPhysicalDeviceVulkan12Properties v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES, &v11};
  VkPhysicalDeviceVulkan13Properties v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES, &v12};
  VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &v13};
  context.api.GetPhysicalDeviceProperties2(device, &all);
  context.api.GetPhysicalDeviceMemoryProperties(device, &context.memory);
  const VkPhysicalDeviceProperties& core = all.properties;
  context.most_groups = core.limits.maxComputeWorkGroupCount[0];
  context.most_bytes = std::min(v11.maxMemoryAllocationSize, v13.maxBufferSize);
  context.most_allocations = core.limits.maxMemoryAllocationCount;
  context.missing = features.missing(v11.subgroupSupportedOperations);
  context.sets_subgroup_size = (v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0;
  if (!context.sets_subgroup_size && v13.minSubgroupSize != v13.maxSubgroupSize) {
    throw UnsupportedError({}, "{} cannot fix the subgroup size of a compute shader", core.deviceName);
  }

  Description& description = context.description;
  description.name = core.deviceName;
  description.identity =
      text("{} {} {} {} {}", description.name, core.vendorID, core.deviceID, core.driverVersion, v12.driverInfo);
  description.is_software = core.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
  VulkanLimits& limits = description.limits;
  limits.subgroup_size = static_cast<int>(std::clamp(kWarp, v13.minSubgroupSize, v13.maxSubgroupSize));
  const int64_t most_subgroups = context.sets_subgroup_size ? v13.maxComputeWorkgroupSubgroups : INT32_MAX;
  limits.max_threads = static_cast<int>(
      std::min<int64_t>({core.limits.maxComputeWorkGroupInvocations, core.limits.maxComputeWorkGroupSize[0],
                         most_subgroups * limits.subgroup_size}));
  limits.shared_bytes = core.limits.maxComputeSharedMemorySize;
  limits.shapes = matrix_shapes(context.api, device, features);
  limits.shaders = {.float_atomics = features.adds_floats(),
                    .exact_division = description.is_software,
                    .unrolls = !description.is_software};
  context.float_modes = float_modes(v12);
}

std::unique_ptr<Context> open() {
  static Instance& instance = *new Instance;
  if (instance.handle == nullptr) open_instance(instance);
  VkPhysicalDevice physical = choose_device(instance);
  auto context = std::make_unique<Context>();
  const GladVulkanContext& api = context->api = instance.functions(physical);
  const Features features(api, physical);
  describe(*context, physical, features);

  const auto families =
      listed<VkQueueFamilyProperties>([&](auto... to) { api.GetPhysicalDeviceQueueFamilyProperties(physical, to...); });
  const auto computes =
      std::ranges::find_if(families, [](const auto& one) { return (one.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0; });
  if (computes == families.end()) refuse(text("{} has no compute queue", context->description.name));
  context->family = computes - families.begin();
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = context->family,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkDeviceCreateInfo request{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                   .pNext = &features.core,
                                   .queueCreateInfoCount = 1,
                                   .pQueueCreateInfos = &queue,
                                   .enabledExtensionCount = static_cast<uint32_t>(features.extensions.size()),
                                   .ppEnabledExtensionNames = features.extensions.data()};
  if (const VkResult result = api.CreateDevice(physical, &request, nullptr, &context->device); result != VK_SUCCESS) {
    refuse(text("{} cannot be opened (VkResult {})", context->description.name, static_cast<int>(result)));
  }
  api.GetDeviceQueue(context->device, context->family, 0, &context->queue);
  const VkPushConstantRange constants{VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(PushConstants)};
  const VkPipelineLayoutCreateInfo layout{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                          .pushConstantRangeCount = 1,
                                          .pPushConstantRanges = &constants};
  context->check(api.CreatePipelineLayout(context->device, &layout, nullptr, &context->layout),
                 "making a pipeline layout");
  return context;
}

}  // namespace

Context& Context::get() {
  static Context& context = *open().release();
  if (context.is_inherited()) {
    throw UnsupportedError({}, "Vulkan cannot be used in a process forked after it was opened")
        .hint("use the start method \"spawn\"");
  }
  return context;
}

void Context::check(VkResult result, std::string_view action) const {
  if (result == VK_SUCCESS) return;
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY) {
    throw UnsupportedError({}, "{} ran out of memory while {}", description.name, action);
  }
  throw Error({}, "{} failed on {} (VkResult {}{})", action, description.name, static_cast<int>(result),
              result == VK_ERROR_DEVICE_LOST ? ", the device is lost" : "");
}

}  // namespace tegula::vulkan
