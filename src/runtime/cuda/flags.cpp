#include "runtime/cuda/flags.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <sstream>
#include <string_view>

#include "support/environment.h"

namespace tegula::cuda {
namespace {

constexpr const char* kLineInformation = "--generate-line-info";

enum class FlagUse : uint8_t { Compiler, Assembler, Neither };

/// From nvcc's manual, "Command Option Description".
struct NvccOption {
  std::string_view name;
  std::string_view short_name;
  bool takes_value;
  FlagUse use;
};

constexpr std::array<NvccOption, 36> kNvccOptions{{
    {"--use_fast_math", "-use_fast_math", false, FlagUse::Compiler},
    {"--ftz", "-ftz", true, FlagUse::Compiler},
    {"--prec-div", "-prec-div", true, FlagUse::Compiler},
    {"--prec-sqrt", "-prec-sqrt", true, FlagUse::Compiler},
    {"--fmad", "-fmad", true, FlagUse::Compiler},
    {"--maxrregcount", "-maxrregcount", true, FlagUse::Compiler},
    {"--extra-device-vectorization", "-extra-device-vectorization", false, FlagUse::Compiler},
    {kLineInformation, "-lineinfo", false, FlagUse::Compiler},
    {"--device-debug", "-G", false, FlagUse::Compiler},
    {"--restrict", "-restrict", false, FlagUse::Compiler},
    {"--diag-suppress", "-diag-suppress", true, FlagUse::Compiler},
    {"--disable-warnings", "--disable-warnings", false, FlagUse::Compiler},
    {"--ptxas-options", "-Xptxas", true, FlagUse::Assembler},
    {"--std", "-std", true, FlagUse::Compiler},
    {"--optimize", "--optimize", true, FlagUse::Neither},
    {"--expt-relaxed-constexpr", "-expt-relaxed-constexpr", false, FlagUse::Neither},
    {"--expt-extended-lambda", "-expt-extended-lambda", false, FlagUse::Neither},
    {"--extended-lambda", "-extended-lambda", false, FlagUse::Neither},
    {"--gpu-architecture", "-arch", true, FlagUse::Neither},
    {"--gpu-code", "-code", true, FlagUse::Neither},
    {"--generate-code", "-gencode", true, FlagUse::Neither},
    {"--relocatable-device-code", "-rdc", true, FlagUse::Neither},
    {"--compiler-options", "-Xcompiler", true, FlagUse::Neither},
    {"--compiler-bindir", "-ccbin", true, FlagUse::Neither},
    {"--linker-options", "-Xlinker", true, FlagUse::Neither},
    {"--nvlink-options", "-Xnvlink", true, FlagUse::Neither},
    {"-Xcudafe", "-Xcudafe", true, FlagUse::Neither},
    {"--Werror", "--Werror", true, FlagUse::Neither},
    {"--Wno-deprecated-gpu-targets", "-Wno-deprecated-gpu-targets", false, FlagUse::Neither},
    {"--allow-unsupported-compiler", "-allow-unsupported-compiler", false, FlagUse::Neither},
    {"--forward-unknown-to-host-compiler", "-forward-unknown-to-host-compiler", false, FlagUse::Neither},
    {"--threads", "-t", true, FlagUse::Neither},
    {"--keep", "-keep", false, FlagUse::Neither},
    {"--keep-dir", "-keep-dir", true, FlagUse::Neither},
    {"--resource-usage", "-res-usage", false, FlagUse::Neither},
    {"--cubin", "-cubin", false, FlagUse::Neither},
}};

/// The option at `index`, if it is nvcc's own. Its value follows `=`, or is the next flag, to which `index` then moves.
const NvccOption* read_option(const std::vector<std::string>& flags, size_t& index, std::string& value) {
  const size_t equals = flags[index].find('=');
  const std::string name = flags[index].substr(0, equals);
  const auto found = std::ranges::find_if(
      kNvccOptions, [&](const NvccOption& option) { return name == option.name || name == option.short_name; });
  if (found == kNvccOptions.end()) return nullptr;
  if (equals != std::string::npos) {
    value = flags[index].substr(equals + 1);
  } else if (found->takes_value && index + 1 < flags.size()) {
    value = flags[++index];
  }
  return &*found;
}

/// Whether nvcc would hand it to the host's compiler or linker.
bool is_for_host_tools(std::string_view flag) {
  constexpr std::array kPrefixes{"-W", "-l", "-L", "-fPIC", "-m64"};
  if (flag == "-g" || (flag.size() == 3 && flag.starts_with("-O"))) return true;
  return std::ranges::any_of(kPrefixes, [&](const char* prefix) { return flag.starts_with(prefix); });
}

}  // namespace

std::vector<std::string> flags_for_nvrtc(const std::vector<std::string>& flags) {
  std::vector<std::string> kept;
  for (size_t index = 0; index < flags.size(); ++index) {
    std::string value;
    const NvccOption* option = read_option(flags, index, value);
    if (flags[index] == "-Werror" && index + 1 < flags.size() && !flags[index + 1].starts_with('-')) {
      ++index;  // Unlike the host's, nvcc's names the warnings.
    } else if (option == nullptr) {
      if (!is_for_host_tools(flags[index])) kept.push_back(flags[index] == "-isystem" ? "-I" : flags[index]);
    } else if (option->use == FlagUse::Compiler) {
      kept.push_back(std::string(option->name) + (option->takes_value ? "=" + value : ""));
    } else if (option->use == FlagUse::Assembler) {
      std::istringstream list(value);
      for (std::string part; std::getline(list, part, ',');) kept.push_back("--ptxas-options=" + part);
    }
  }
  if (std::erase(kept, kLineInformation) > 0 || environment("TEGULA_LINE_INFO") == "1")
    kept.emplace_back(kLineInformation);
  return kept;
}

bool wants_line_information(const std::vector<std::string>& flags) {
  return std::ranges::any_of(flags_for_nvrtc(flags), [](const std::string& flag) {
    return flag == kLineInformation || flag == "--device-debug";
  });
}

std::vector<std::string> flags_for_host(const std::vector<std::string>& flags) {
  std::vector<std::string> kept;
  for (size_t index = 0; index < flags.size(); ++index) {
    std::string value;
    if (read_option(flags, index, value) == nullptr) kept.push_back(flags[index]);
  }
  return kept;
}

}  // namespace tegula::cuda
