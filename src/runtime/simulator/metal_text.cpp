#include "runtime/simulator/metal_text.h"

#include <algorithm>
#include <cctype>
#include <sstream>

#include "runtime/simulator/checked_text.h"
#include "support/environment.h"
#include "support/error.h"

namespace tegula::simulator {
namespace {

constexpr std::string_view kLanes =
#include "runtime/simulator/prelude/apple_lanes.h.inc"
    ;
constexpr std::string_view kStandardLibrary =
#include "runtime/simulator/prelude/metal_stdlib.h.inc"
    ;
constexpr std::string_view kTensors =
#include "runtime/simulator/prelude/metal_tensors.h.inc"
    ;

constexpr size_t kNowhere = std::string::npos;

bool is_in_name(unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == ':'; }

/// `const device T* __restrict` becomes `checked::Device<const T>`.
void check_pointers(std::string& line, std::string_view space, std::string_view type) {
  constexpr std::string_view kConst = "const ";
  constexpr std::string_view kRestrict = " __restrict";
  for (size_t at = line.find(space); at != kNowhere; at = line.find(space, at + 1)) {
    const size_t first = at + space.size();
    const size_t star = std::find_if_not(line.begin() + first, line.end(), is_in_name) - line.begin();
    if ((at > 0 && is_in_name(line[at - 1])) || line[star] != '*') continue;
    const bool is_const = std::string_view(line).substr(0, at).ends_with(kConst);
    const size_t start = is_const ? at - kConst.size() : at;
    const size_t end = star + 1 + (line.compare(star + 1, kRestrict.size(), kRestrict) == 0 ? kRestrict.size() : 0);
    line.replace(start, end - start,
                 text("checked::{}<{}{}>", type, is_const ? kConst : "", line.substr(first, star - first)));
  }
}

/// `before T name[count];` becomes `after<T, count> name;`.
void check_array(std::string& line, std::string_view before, std::string_view after) {
  const size_t start = line.find_first_not_of(' ');
  if (!line.ends_with("];") || line.compare(start, before.size(), before) != 0) return;
  const size_t type = start + before.size();
  const size_t name = line.find(' ', type) + 1;
  const size_t count = line.find('[', name) + 1;
  line = line.substr(0, start) + text("{}<{}, {}> {};", after, line.substr(type, name - 1 - type),
                                      line.substr(count, line.size() - 2 - count), line.substr(name, count - 1 - name));
}

/// What the device passes for a kernel's parameter, going by its attribute.
std::string argument_for(std::string_view parameter) {
  const size_t open = parameter.find(" [[");
  const std::string_view attribute = parameter.substr(open + 3, parameter.find("]]") - open - 3);
  if (attribute == "threadgroup_position_in_grid") return "uint3{uint(sim::host->position(sim::Position::Block))}";
  if (attribute == "simdgroup_index_in_threadgroup") return "sim::host->position(sim::Position::Thread) / 32";
  if (attribute == "thread_index_in_simdgroup") return "checked::lane()";
  if (!attribute.starts_with("buffer(")) throw UnsupportedError({}, "the simulator has no attribute `{}`", attribute);
  std::string_view type = parameter.substr(0, parameter.rfind(' ', open - 1));
  type.remove_prefix(type.find_first_not_of(" \n"));
  if (type.ends_with('&')) type.remove_suffix(1);
  return text("checked::argument(({}*)nullptr, arguments[{}])", type, attribute.substr(attribute.find('(')));
}

/// Calls a kernel as its own signature asks.
std::string call_of(const std::string& entry, std::string_view listing) {
  const size_t start = listing.find(text("kernel void {}(", entry));
  if (start == kNowhere) throw Error({}, "the MSL text has no kernel `{}`", entry);
  std::vector<std::string> arguments;
  for (size_t at = listing.find('(', start); listing.at(at) != ')';) {
    const size_t end = listing.find("]]", at) + 2;
    arguments.push_back(argument_for(listing.substr(at + 1, end - at - 1)));
    at = end;
  }
  return text("{}({})", entry, join(arguments));
}

}  // namespace

std::string simulated_chip() {
  std::string chip = environment("TEGULA_SIMULATED_CHIP", "m5");
  if (chip != "m4" && chip != "m5") throw Error({}, "TEGULA_SIMULATED_CHIP must be m4 or m5, but is `{}`", chip);
  return chip;
}

std::string metal_listing(const Artifact& artifact) {
  std::istringstream lines(artifact.source);
  std::string listing;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("#include <")) line.clear();
    check_pointers(line, "device ", "Device");
    check_pointers(line, "threadgroup ", "Threadgroup");
    check_pointers(line, "thread ", "Thread");
    check_array(line, "alignas(16) ", "alignas(16) tg::Local");
    check_array(line, "threadgroup ", "checked::Memory");
    listing += line + '\n';
  }
  return with_checked_writes(listing, /*everywhere=*/true);
}

std::string metal_program(const Artifact& artifact, std::string_view host_prelude) {
  const bool has_tensors = artifact.source.find("#include <MetalPerformancePrimitives/") != kNowhere;
  const std::string listing = metal_listing(artifact);
  std::string source = text("#define tg sim\n#define half host_half\n{}#undef tg\n#undef half\n", host_prelude);
  source += text("#define TG_TENSOR_CELL {}_tensor_cell\n", simulated_chip());
  source += text("{}{}{}", kLanes, kStandardLibrary, has_tensors ? kTensors : "");
  // The device inlines everything; here that would only slow the compiler down.
  source += "#undef TG_FUNCTION\n#define always_inline unused\n";
  source +=
      text("#define kernel\n#define thread\n#define constant const\nTG_KERNELS\n#line 1 \"kernels\"\n{}", listing);
  for (size_t index = 0; index < artifact.launches.size(); index++) {
    source += text("extern \"C\" void tegula_launch{}(const sim::Span* arguments) {{ {}; }}\n", index,
                   call_of(artifact.launches[index].entry, listing));
  }
  return source;
}

}  // namespace tegula::simulator
