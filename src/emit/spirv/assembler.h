// Writes a SPIR-V module as words and, side by side, as the text that spirv-as reads. It knows nothing of the IR.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#define SPV_ENABLE_UTILITY_CODE
#include <spirv/unified1/GLSL.std.450.h>

#include <spirv/unified1/spirv.hpp11>

namespace tegula::spirv {

struct Id {
  uint32_t number = 0;

  explicit operator bool() const { return number != 0; }
  bool operator==(const Id&) const = default;
};

/// One or more operands of an instruction, in both spellings.
struct Operand {
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(Id id);
  Operand(uint32_t literal);
  Operand(const std::string& literal);
  Operand(spv::BuiltIn value) : Operand(value, spv::BuiltInToString(value)) {}
  Operand(spv::Capability value) : Operand(value, spv::CapabilityToString(value)) {}
  Operand(spv::Decoration value) : Operand(value, spv::DecorationToString(value)) {}
  Operand(spv::ExecutionMode value) : Operand(value, spv::ExecutionModeToString(value)) {}
  Operand(spv::StorageClass value) : Operand(value, spv::StorageClassToString(value)) {}
  // NOLINTEND(google-explicit-constructor)
  template <class Enumeration>
  Operand(Enumeration value, std::string name) : words{static_cast<uint32_t>(value)}, spelling(std::move(name)) {}

  std::vector<uint32_t> words;
  std::string spelling;
};

using Operands = std::vector<Operand>;

class Assembler {
 public:
  /// The parts of a module, in order. The last two belong to the function being written.
  enum class Section : uint8_t {
    Capabilities,
    Extensions,
    Imports,
    Model,
    Entries,
    Modes,
    Decorations,
    Globals,
    Functions,
    Variables,
    Code
  };

  Assembler();

  Id fresh() { return {++last_}; }
  /// Declares a capability, and the extension that has it, once.
  void require(spv::Capability capability, const std::string& extension = "");
  bool has(spv::Capability capability) const { return capabilities_.contains(capability); }

  /// An instruction with no result.
  void write(spv::Op op, const Operands& operands = {}, Section section = Section::Code);
  /// An instruction with a result, whose `type` is null if it has none.
  Id define(spv::Op op, Id type, const Operands& operands = {}, Section section = Section::Code);
  /// A type or constant. Asking for the same again gives the same id.
  Id intern(spv::Op op, Id type, const Operands& operands = {});
  /// An instruction of GLSL.std.450.
  Id extended(GLSLstd450 instruction, const char* name, Id type, const std::vector<Id>& operands);
  void decorate(Id target, Operands decoration);

  Id word_type() { return intern(spv::Op::OpTypeInt, {}, {32, 0}); }
  Id word(uint32_t value) { return intern(spv::Op::OpConstant, word_type(), {value}); }
  Id pointer_type(spv::StorageClass storage, Id type) { return intern(spv::Op::OpTypePointer, {}, {storage, type}); }

  /// Starts a function with no parameter and no result.
  Id begin_function();
  void end_function();
  Id local_variable(Id type);
  void begin_block(Id label);
  Id current_block() const { return block_; }

  std::string binary() const;
  std::string listing() const;

 private:
  struct Stream {
    std::vector<uint32_t> words;
    std::string listing;
  };

  Stream& stream(Section section) { return streams_[static_cast<size_t>(section)]; }
  void append(Section section, spv::Op op, Id type, Id result, const Operands& operands);

  std::array<Stream, static_cast<size_t>(Section::Code) + 1> streams_;
  std::unordered_map<std::string, Id> interned_;
  std::set<spv::Capability> capabilities_;
  std::set<std::string> extensions_;
  uint32_t last_ = 0;
  Id glsl_;
  Id block_;
};

}  // namespace tegula::spirv
