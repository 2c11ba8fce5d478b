#include "emit/spirv/assembler.h"

#include <cstring>
#include <utility>

#include "support/error.h"

namespace tegula::spirv {
namespace {

constexpr uint32_t kVersion = 0x00010600;
constexpr size_t kLongestInstruction = 0xffff;

}  // namespace

Operand::Operand(Id id) : words{id.number}, spelling("%" + std::to_string(id.number)) {}

Operand::Operand(uint32_t literal) : words{literal}, spelling(std::to_string(literal)) {}

Operand::Operand(const std::string& literal) : words(literal.size() / 4 + 1), spelling('"' + literal + '"') {
  std::memcpy(words.data(), literal.data(), literal.size());
}

Assembler::Assembler() {
  require(spv::Capability::Shader);
  require(spv::Capability::VulkanMemoryModel);
  require(spv::Capability::PhysicalStorageBufferAddresses);
  write(spv::Op::OpMemoryModel,
        {{spv::AddressingModel::PhysicalStorageBuffer64, "PhysicalStorageBuffer64"},
         {spv::MemoryModel::Vulkan, "Vulkan"}},
        Section::Model);
}

void Assembler::require(spv::Capability capability, const std::string& extension) {
  if (capabilities_.insert(capability).second) write(spv::Op::OpCapability, {capability}, Section::Capabilities);
  if (!extension.empty() && extensions_.insert(extension).second) {
    write(spv::Op::OpExtension, {extension}, Section::Extensions);
  }
}

void Assembler::append(Section section, spv::Op op, Id type, Id result, const Operands& operands) {
  auto& [words, listing] = stream(section);
  const size_t start = words.size();
  words.push_back(static_cast<uint32_t>(op));
  if (type) words.push_back(type.number);
  if (result) words.push_back(result.number);
  if (section >= Section::Variables && op != spv::Op::OpLabel) listing += "  ";
  if (result) listing += Operand(result).spelling + " = ";
  listing += spv::OpToString(op);
  if (type) listing += " " + Operand(type).spelling;
  for (const Operand& operand : operands) {
    words.insert(words.end(), operand.words.begin(), operand.words.end());
    listing.append(" ").append(operand.spelling);
  }
  listing += '\n';
  if (words.size() - start > kLongestInstruction) {
    throw UnsupportedError({}, "an {} has {} operands, more than SPIR-V allows", spv::OpToString(op), operands.size());
  }
  words[start] |= (words.size() - start) << spv::WordCountShift;
}

void Assembler::write(spv::Op op, const Operands& operands, Section section) { append(section, op, {}, {}, operands); }

Id Assembler::define(spv::Op op, Id type, const Operands& operands, Section section) {
  const Id result = fresh();
  append(section, op, type, result, operands);
  return result;
}

Id Assembler::intern(spv::Op op, Id type, const Operands& operands) {
  std::vector<uint32_t> key{static_cast<uint32_t>(op), type.number};
  for (const Operand& operand : operands) key.insert(key.end(), operand.words.begin(), operand.words.end());
  Id& known = interned_[{reinterpret_cast<const char*>(key.data()), key.size() * sizeof(uint32_t)}];
  if (!known) known = define(op, type, operands, Section::Globals);
  return known;
}

Id Assembler::extended(GLSLstd450 instruction, const char* name, Id type, const std::vector<Id>& operands) {
  if (!glsl_) glsl_ = define(spv::Op::OpExtInstImport, {}, {std::string("GLSL.std.450")}, Section::Imports);
  Operands all{glsl_, {instruction, name}};
  all.insert(all.end(), operands.begin(), operands.end());
  return define(spv::Op::OpExtInst, type, all);
}

void Assembler::decorate(Id target, Operands decoration) {
  decoration.insert(decoration.begin(), target);
  write(spv::Op::OpDecorate, decoration, Section::Decorations);
}

Id Assembler::begin_function() {
  const Id nothing = intern(spv::Op::OpTypeVoid, {});
  const Id signature = intern(spv::Op::OpTypeFunction, {}, {nothing});
  const Id function = define(spv::Op::OpFunction, nothing, {{spv::FunctionControlMask::MaskNone, "None"}, signature},
                             Section::Functions);
  block_ = define(spv::Op::OpLabel, {}, {}, Section::Functions);
  return function;
}

void Assembler::end_function() {
  write(spv::Op::OpReturn);
  Stream& functions = stream(Section::Functions);
  for (const Section section : {Section::Variables, Section::Code}) {
    const Stream part = std::exchange(stream(section), {});
    functions.words.insert(functions.words.end(), part.words.begin(), part.words.end());
    functions.listing += part.listing;
  }
  write(spv::Op::OpFunctionEnd, {}, Section::Functions);
}

Id Assembler::local_variable(Id type) {
  constexpr auto kStorage = spv::StorageClass::Function;
  return define(spv::Op::OpVariable, pointer_type(kStorage, type), {kStorage}, Section::Variables);
}

void Assembler::begin_block(Id label) {
  append(Section::Code, spv::Op::OpLabel, {}, label, {});
  block_ = label;
}

std::string Assembler::binary() const {
  std::vector<uint32_t> words{spv::MagicNumber, kVersion, 0, last_ + 1, 0};
  for (const Stream& part : streams_) words.insert(words.end(), part.words.begin(), part.words.end());
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint32_t)};
}

std::string Assembler::listing() const {
  std::string whole = "; SPIR-V\n; Version: 1.6\n";
  for (const Stream& part : streams_) whole += part.listing;
  return whole;
}

}  // namespace tegula::spirv
