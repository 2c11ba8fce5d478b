// An entry point's frame: its arguments, its indices and its modes.
#include "emit/spirv.h"

#include "analysis/effects.h"
#include "emit/plan.h"
#include "emit/spirv/expand.h"
#include "emit/spirv/writer.h"
#include "support/shader_interface.h"

namespace tegula {
namespace spirv {
namespace {

using Section = Assembler::Section;

/// Without these a driver may round toward zero, flush Float16, and take every number to be finite. Some devices want
/// one mode for several widths, so all are named. The runtime leaves out those that its device does not offer.
void control_floats(Assembler& out, Id entry) {
  using Mode = spv::ExecutionMode;
  const auto set = [&](spv::Capability capability, Mode mode, std::initializer_list<uint32_t> widths) {
    out.require(capability);
    for (const uint32_t bits : widths) out.write(OpExecutionMode, {entry, mode, bits}, Section::Modes);
  };
  set(spv::Capability::SignedZeroInfNanPreserve, Mode::SignedZeroInfNanPreserve, {16, 32, 64});
  set(spv::Capability::RoundingModeRTE, Mode::RoundingModeRTE, {16, 32, 64});
  if (out.has(spv::Capability::Float16) || out.has(spv::Capability::Float64))
    set(spv::Capability::DenormPreserve, Mode::DenormPreserve, {16, 64});
}

}  // namespace

Id Writer::write_entry(const std::string& name) {
  if (launch_.threads > target_.max_threads) {
    throw UnsupportedError(where_, "the block has {} threads, but {} allows {}", launch_.threads, target_.name,
                           target_.max_threads);
  }
  const Id entry = out_.begin_function();
  survey();
  read_arguments();
  read_indices();
  statement(launch_.body);
  out_.end_function();

  Operands operands{{spv::ExecutionModel::GLCompute, "GLCompute"}, entry, name};
  operands.insert(operands.end(), interface_.begin(), interface_.end());
  out_.write(OpEntryPoint, operands, Section::Entries);
  out_.write(OpExecutionMode, {entry, spv::ExecutionMode::LocalSize, static_cast<uint32_t>(launch_.threads), 1, 1},
             Section::Modes);
  return entry;
}

void Writer::survey() {
  loads_may_move_ = !contains<MatrixLoad>(launch_.body);
  for (const Buffer& buffer : effects_of(launch_.body).writes) {
    if (buffer->scope == Scope::Global) written_.insert(buffer);
  }
  walk(launch_.body, [&](const Stmt& stmt) {
    if (const auto* store = stmt.as<Store>()) used_by_element_.insert(store->to.buffer);
    if (const auto* move = stmt.as<Move>(); move && move->count * bits_of(move->to.buffer->type) >= 32) {
      moved_in_words_.insert({root(move->to.buffer), root(move->from.buffer)});
    }
  });
  walk_exprs(launch_.body, [&](const Expr& node) {
    if (node->op == Op::Load && node->buffer->tiles) used_by_element_.insert(node->buffer);
  });
}

Id Writer::global_variable(spv::StorageClass storage, Id type, const Operands& initial) {
  Operands operands{storage};
  operands.insert(operands.end(), initial.begin(), initial.end());
  const Id variable = out_.define(OpVariable, out_.pointer_type(storage, type), operands, Section::Globals);
  interface_.emplace_back(variable);
  return variable;
}

Id Writer::block_type(const std::vector<std::pair<Id, uint32_t>>& members_at_offsets) {
  Operands members;
  for (const auto& member : members_at_offsets) members.emplace_back(member.first);
  const Id type = out_.define(OpTypeStruct, {}, members, Section::Globals);
  out_.decorate(type, {spv::Decoration::Block});
  uint32_t index = 0;
  for (const auto& member : members_at_offsets) {
    out_.write(OpMemberDecorate, {type, index++, spv::Decoration::Offset, member.second}, Section::Decorations);
  }
  return type;
}

Id Writer::built_in(spv::BuiltIn which, Id type) {
  const Id variable = global_variable(spv::StorageClass::Input, type);
  out_.decorate(variable, {spv::Decoration::BuiltIn, which});
  return out_.define(OpLoad, type, {variable});
}

void Writer::read_arguments() {
  constexpr auto kStorage = spv::StorageClass::PushConstant;
  constexpr uint32_t kFirstWord = 3;
  const std::vector<Parameter> arguments = entry_arguments(program_);
  const bool in_memory = arguments.size() > PushConstants::kWords;
  const Id word = type_of(DType::UInt64);
  std::vector<std::pair<Id, uint32_t>> members{{out_.word_type(), offsetof(PushConstants, first_block)},
                                               {out_.word_type(), offsetof(PushConstants, blocks)},
                                               {word, offsetof(PushConstants, log)}};
  for (size_t index = 0; index < (in_memory ? 1 : arguments.size()); ++index) {
    members.emplace_back(word, offsetof(PushConstants, words) + index * sizeof(uint64_t));
  }
  const Id constants = global_variable(kStorage, block_type(members));
  const auto member = [&](uint32_t index, DType type) {
    const Id at = out_.define(OpAccessChain, out_.pointer_type(kStorage, type_of(type)), {constants, out_.word(index)});
    return held(out_.define(OpLoad, type_of(type), {at}), type);
  };

  const Id groups = built_in(spv::BuiltIn::WorkgroupId, type_of(Unit{DType::UInt32, 3}));
  const Expr group = held(out_.define(OpCompositeExtract, out_.word_type(), {groups, 0}), DType::Int32);
  const Var& block = launch_.blocks.front();
  variables_[block->integer] = value(cast(block->type, member(0, DType::Int32) + group));
  if (launch_.persistent) variables_[launch_.launched->integer] = value(member(1, DType::Int32));
  hidden_zero_ = shift_right(member(1, DType::UInt32), 31);
  log_address_ = member(2, DType::UInt64);

  const Buffer table = make_buffer("arguments", DType::UInt64, Scope::Global, {std::ssize(arguments)});
  if (in_memory) addresses_[table] = member(kFirstWord, DType::UInt64);
  for (int index = 0; index < arguments.size(); ++index) {
    const Expr bits = in_memory ? load_element({table, {index}, true}) : member(kFirstWord + index, DType::UInt64);
    if (const Var& scalar = arguments[index].scalar) {
      variables_[scalar->integer] =
          value(scalar->type == DType::Bool ? cast(DType::Bool, bits) : from_bits(scalar->type, bits));
    } else {
      addresses_[arguments[index].tensor] = bits;
    }
  }
}

/// Only a block of whole subgroups is sure to number them densely, and only then does it matter which is which.
void Writer::read_indices() {
  const auto read = [&](spv::BuiltIn which) { return held(built_in(which, out_.word_type()), DType::Int32); };
  const int size = target_.warp_size;
  Expr thread, warp, lane;
  if (launch_.threads % size == 0) {
    out_.require(spv::Capability::GroupNonUniform);
    warp = read(spv::BuiltIn::SubgroupId);
    lane = read(spv::BuiltIn::SubgroupLocalInvocationId);
    thread = warp * size + lane;
  } else {
    thread = read(spv::BuiltIn::LocalInvocationIndex);
    warp = thread / size;
    lane = thread % size;
  }
  variables_[launch_.thread->integer] = value(thread);
  variables_[launch_.warp->integer] = value(warp);
  variables_[launch_.lane->integer] = value(lane);
}

}  // namespace spirv

void emit_spirv(const Program& program, const Target& target, Artifact& artifact) {
  spirv::Assembler out;
  std::vector<spirv::Id> entries;
  // A module must have an entry point.
  const std::vector<Launch> nothing{{.blocks = {Var("block")}}};
  for (const Launch& launch : program.launches.empty() ? nothing : program.launches) {
    const std::string name = text("launch{}", entries.size());
    if (!program.launches.empty()) artifact.launches[entries.size()].entry = name;
    entries.push_back(spirv::Writer(out, program, launch, target, artifact.messages).write_entry(name));
  }
  for (const spirv::Id entry : entries) spirv::control_floats(out, entry);
  artifact.source = out.listing();
  artifact.binary = out.binary();
}

}  // namespace tegula
