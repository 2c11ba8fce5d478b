#include "runtime/export/needs.h"

#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "runtime/host_compiler.h"
#include "runtime/identity.h"
#include "runtime/metal/probe.h"
#include "runtime/vulkan/gpu.h"
#include "support/members.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tegula {
namespace {

using Words = std::vector<std::string>;

/// "Linux-x86_64", "Darwin-arm64".
std::string system_word() {
  utsname system{};
  uname(&system);
  return text("{}-{}", system.sysname, system.machine);
}

#if defined(__x86_64__)

/// An instruction set that a compiler may use unasked, and the bit of CPUID that announces it.
struct Extension {
  enum Register : uint8_t { A, B, C, D };

  const char* word;  ///< The compiler's macro, without its outer underscores.
  unsigned leaf, subleaf;
  Register place;
  int bit;
};

using enum Extension::Register;
constexpr unsigned kExtended = 0x80000001;
// clang-format off
constexpr Extension kExtensions[] = {
    {"SSE3", 1, 0, C, 0},            {"SSSE3", 1, 0, C, 9},           {"FMA", 1, 0, C, 12},
    {"SSE4_1", 1, 0, C, 19},         {"SSE4_2", 1, 0, C, 20},         {"MOVBE", 1, 0, C, 22},
    {"POPCNT", 1, 0, C, 23},         {"AVX", 1, 0, C, 28},            {"F16C", 1, 0, C, 29},
    {"BMI", 7, 0, B, 3},             {"AVX2", 7, 0, B, 5},            {"BMI2", 7, 0, B, 8},
    {"AVX512F", 7, 0, B, 16},        {"AVX512DQ", 7, 0, B, 17},       {"ADX", 7, 0, B, 19},
    {"AVX512IFMA", 7, 0, B, 21},     {"AVX512ER", 7, 0, B, 27},       {"AVX512CD", 7, 0, B, 28},
    {"AVX512BW", 7, 0, B, 30},       {"AVX512VL", 7, 0, B, 31},       {"AVX512VBMI", 7, 0, C, 1},
    {"AVX512VBMI2", 7, 0, C, 6},     {"GFNI", 7, 0, C, 8},            {"AVX512VNNI", 7, 0, C, 11},
    {"AVX512BITALG", 7, 0, C, 12},   {"AVX512VPOPCNTDQ", 7, 0, C, 14}, {"AVX512FP16", 7, 0, D, 23},
    {"AVXVNNI", 7, 1, A, 4},         {"AVX512BF16", 7, 1, A, 5},      {"AVXIFMA", 7, 1, A, 23},
    {"AVXVNNIINT8", 7, 1, D, 4},     {"AVXNECONVERT", 7, 1, D, 5},    {"AVXVNNIINT16", 7, 1, D, 10},
    {"APX_F", 7, 1, D, 21},          {"LZCNT", kExtended, 0, C, 5},   {"SSE4A", kExtended, 0, C, 6},
    {"XOP", kExtended, 0, C, 11},    {"FMA4", kExtended, 0, C, 16},   {"TBM", kExtended, 0, C, 21},
};
// clang-format on

std::array<unsigned, 4> cpuid(unsigned leaf, unsigned subleaf) {
  std::array<unsigned, 4> answer{};
  __get_cpuid_count(leaf, subleaf, &answer[A], &answer[B], &answer[C], &answer[D]);
  return answer;
}

Words processor_offers() {
  Words words;
  for (const Extension& extension : kExtensions) {
    if ((cpuid(extension.leaf, extension.subleaf)[extension.place] >> extension.bit & 1) != 0) {
      words.emplace_back(extension.word);
    }
  }
  // AVX10 has a version, in a leaf of its own.
  if ((cpuid(7, 1)[D] >> 19 & 1) != 0 && (cpuid(0x24, 0)[B] & 0xff) >= 2) words.emplace_back("AVX10_2");
  // The system must also save the wide registers.
  if (!__builtin_cpu_supports("avx")) std::erase(words, "AVX");
  if (!__builtin_cpu_supports("avx512f")) std::erase(words, "AVX512F");
  return words;
}

Words processor_needs(Words flags) {
  flags.insert(flags.end(), {"-E", "-dM"});
  const std::string macros = compile_shared_library("", flags);
  Words words{"AVX10_2"};
  for (const Extension& extension : kExtensions) words.emplace_back(extension.word);
  std::erase_if(words, [&](const std::string& word) { return macros.find(" __" + word + "__ ") == std::string::npos; });
  return words;
}

#else

/// Linux lists the processor's instruction sets, and macOS only names it.
Words processor_offers() {
  std::istringstream listed(instruction_sets());
  Words words;
  for (std::string word; listed >> word;) words.push_back(word);
  return words;
}

/// Any flag may turn on all that this processor has.
Words processor_needs(const Words& flags) { return flags.empty() ? Words() : processor_offers(); }

#endif

/// A cubin runs on later GPUs of its major version, unless its architecture ends in a letter.
Words cuda_offers(int capability) {
  Words words{text("sm_{}a", capability)};
  for (int older = capability / 10 * 10; older <= capability; ++older) words.push_back(text("sm_{}", older));
  return words;
}

std::string word_for(const MatrixShape& shape) {
  return text("{}-matrix-{}x{}x{}-{}-{}-{}", shape.family == MatrixUnit::Family::CooperativeKhr ? "khr" : "nv", shape.m,
              shape.n, shape.k, name_of(shape.types.a), name_of(shape.types.b), name_of(shape.types.c));
}

/// What code for this device relies on without declaring it. The engine checks the capabilities that code declares.
Words vulkan_traits() {
  static_assert(member_count<VulkanLimits>() == 5 && member_count<Target::Shaders>() == 3,
                "if code can rely on the new member, exported kernels need a word for it here");
  const VulkanLimits& limits = vulkan::description().limits;
  Words words{text("subgroups-of-{}", limits.subgroup_size)};
  if (limits.shaders.exact_division) words.emplace_back("exact-division");
  return words;
}

std::string lacking(Words needs, const Words& offers, std::string_view device) {
  std::erase_if(needs, [&](const std::string& need) { return std::ranges::count(offers, need) != 0; });
  return needs.empty() ? "" : text("it needs {}, which {} lacks", join(needs), device);
}

std::string vulkan_obstacle(const Bundle::Edition& edition) {
  const vulkan::Description& device = vulkan::description();
  for (const Bundle::Code* code : {&edition.aligned, &edition.general}) {
    for (const Artifact::Launch& launch : code->artifact.launches) {
      if (launch.threads <= device.limits.max_threads && launch.shared_bytes <= device.limits.shared_bytes) continue;
      return text("a block needs {} threads and {} bytes of shared memory, and {} has {} and {}", launch.threads,
                  launch.shared_bytes, device.name, device.limits.max_threads, device.limits.shared_bytes);
    }
  }
  Words offers = vulkan_traits();
  for (const MatrixShape& shape : device.limits.shapes) offers.push_back(word_for(shape));
  return lacking(edition.needs, offers, device.name);
}

}  // namespace

Words host_needs(const Words& flags) {
  Words words = processor_needs(flags);
  words.insert(words.begin(), system_word());
  return words;
}

Words vulkan_needs(const std::vector<const MatrixUnit*>& units) {
  Words words = vulkan_traits();
  for (const MatrixUnit* unit : units) {
    const std::string word = word_for({unit->family, unit->m, unit->n, unit->k, unit->types.front()});
    if (std::ranges::count(words, word) == 0) words.push_back(word);
  }
  return words;
}

std::string obstacle_to(const Bundle::Edition& edition, const Gpu* gpu) {
  if (edition.engine == Engine::Vulkan) return vulkan_obstacle(edition);
  if (edition.engine == Engine::Cuda) {
    return lacking(edition.needs, cuda_offers(gpu->generation),
                   text("{}, an sm_{} device,", to_string(gpu->device), gpu->generation));
  }
  if (edition.engine == Engine::Hip) {
    return lacking(edition.needs, {gpu->architecture},
                   text("{}, a {} device,", to_string(gpu->device), gpu->architecture));
  }
  if (edition.engine == Engine::Metal) {
    const bool has_tensors = !edition.needs.empty() && metal4_obstacle(/*simulate=*/false).empty();
    return lacking(edition.needs, has_tensors ? Words{"metal4"} : Words(), "this GPU");
  }
  Words offers = processor_offers();
  offers.push_back(system_word());
  return lacking(edition.needs, offers, text("this machine ({}, {})", system_word(), processor_name()));
}

}  // namespace tegula
