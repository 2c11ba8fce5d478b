#include "runtime/export/validate.h"

#include <algorithm>
#include <set>

namespace tegula {
namespace {

void require(bool condition, std::string_view what) {
  if (!condition) throw Error({}, "{} is malformed", what);
}

bool indexes(int64_t index, size_t count) { return static_cast<uint64_t>(index) < count; }

void validate(const Formula& formula, const Artifact& artifact) {
  int64_t depth = 0;
  for (const Formula::Step& step : formula.steps) {
    const bool is_symbol = step.op == Formula::Op::Symbol;
    depth += is_symbol || step.op == Formula::Op::Constant ? 1 : -1;
    require(depth > 0 && (!is_symbol || indexes(step.operand, artifact.symbols.size())), "a formula");
  }
  require(depth == 1, "a formula");
}

void validate(const std::vector<Formula>& shape, const std::vector<Formula>& strides, const Artifact& artifact) {
  require(!shape.empty() && shape.size() == strides.size(), "a tensor's shape");
  // Sizes are turned into bytes with no check for overflow.
  const auto is_modest = [](const Formula::Step& step) { return step.operand / (int64_t{1} << 56) == 0; };
  for (const std::vector<Formula>* sizes : {&shape, &strides}) {
    for (const Formula& size : *sizes) {
      validate(size, artifact);
      require(std::ranges::all_of(size.steps, is_modest), "a tensor's shape");
    }
  }
}

void validate(const Artifact::Launch& launch, const Artifact& artifact) {
  validate(launch.blocks, artifact);
  require(launch.threads > 0 && launch.cluster_blocks >= 0 && indexes(launch.shared_bytes, size_t{1} << 40),
          "a launch");
  for (const Artifact::TensorMap& map : launch.tensor_maps) {
    validate(map.shape, map.strides, artifact);
    require(map.box.size() == map.shape.size() &&
                indexes(map.tensor, artifact.parameters.size() + artifact.workspaces.size()),
            "a tensor map");
  }
}

/// A header, and then whole instructions, each of which starts with its length.
void validate_spirv(const std::string& bytes) {
  constexpr size_t kWord = 4;
  size_t at = 5 * kWord;
  while (at + kWord <= bytes.size()) {
    const size_t length = static_cast<uint8_t>(bytes[at + 2]) | static_cast<uint8_t>(bytes[at + 3]) << 8;
    require(length != 0, "the SPIR-V");
    at += length * kWord;
  }
  require(at == bytes.size(), "the SPIR-V");
}

void validate(const Bundle::Code& code, Engine engine) {
  const Artifact& artifact = code.artifact;
  const std::vector<Artifact::Parameter>& parameters = artifact.parameters;
  for (const Artifact::Parameter& parameter : parameters) {
    if (parameter.is_tensor) validate(parameter.shape, parameter.strides, artifact);
  }
  for (const Artifact::Parameter& workspace : artifact.workspaces) {
    validate(workspace.shape, workspace.strides, artifact);
  }
  for (const Artifact::Symbol& symbol : artifact.symbols) {
    require(symbol.parameter == -1 || indexes(symbol.parameter, parameters.size()), "a symbol");
  }
  for (const Artifact::Launch& launch : artifact.launches) validate(launch, artifact);
  for (const int parameter : artifact.assumptions.aligned_parameters) {
    require(indexes(parameter, parameters.size()), "an assumption");
  }
  for (const Artifact::Assumptions::Range& range : artifact.assumptions.ranges) {
    validate(range.value, artifact);
    require(range.multiple_of > 0, "an assumption");
  }
  for (const Artifact::Requirement& requirement : artifact.requirements) validate(requirement.condition, artifact);
  for (const Artifact::Message& message : artifact.messages) {
    require(message.pieces.size() == message.values.size() + 1, "a message");
  }
  if (engine == Engine::Vulkan) return validate_spirv(artifact.binary);
  if (engine == Engine::Metal) return require(artifact.messages.empty() || !artifact.workspaces.empty(), "a message");
  require(!code.binary.empty(), "the code");
}

/// A call is checked against one artifact, and may then run another.
bool take_same_arguments(const Artifact& a, const Artifact& b) {
  const auto alike = [](const Artifact::Parameter& one, const Artifact::Parameter& other) {
    return one.is_tensor == other.is_tensor && one.type == other.type && one.shape.size() == other.shape.size();
  };
  return std::ranges::equal(a.parameters, b.parameters, alike) &&
         std::ranges::equal(a.symbols, b.symbols, {}, &Artifact::Symbol::parameter, &Artifact::Symbol::parameter);
}

}  // namespace

void validate(const Bundle& bundle) {
  require(!bundle.editions.empty(), "the list of editions");
  const Artifact& first = bundle.editions.front().aligned.artifact;
  for (const Bundle::Edition& edition : bundle.editions) {
    require(edition.engine == bundle.editions.front().engine, "the list of editions");
    std::vector<const Bundle::Code*> codes{&edition.aligned};
    if (edition.refusal.empty()) codes.push_back(&edition.general);
    for (const Bundle::Specialised& variant : edition.variants) {
      require(std::ranges::is_sorted(variant.waived), "a variant");
      codes.push_back(&variant.code);
    }
    for (const Bundle::Code* code : codes) {
      validate(*code, edition.engine);
      require(take_same_arguments(first, code->artifact), "a list of parameters");
    }
  }
  std::set<size_t> seen;
  for (const size_t output : bundle.outputs) {
    require(output < first.parameters.size() && first.parameters[output].is_tensor && seen.insert(output).second,
            "the list of outputs");
  }
}

}  // namespace tegula
