// Loads, stores and atomics. A global tensor is an address. Shared memory is one block, seen as an array of each type
// that the kernel needs. A Local buffer is an array of cells, which narrower or wider elements are cut from.
#include "analysis/facts.h"
#include "emit/plan.h"
#include "emit/spirv/expand.h"
#include "emit/spirv/writer.h"

namespace tegula::spirv {
namespace {

using spv::Capability;
using Semantics = spv::MemorySemanticsMask;

constexpr int64_t kWidestBytes = 16;

/// The type that stands for `type` in memory.
DType stored_as(DType type) { return type == DType::Bool || bits_of(type) < 8 ? DType::UInt8 : type; }

/// `whole`, an unsigned integer, with the bits from `position` up replaced by those of `part`.
Expr with_part(const Expr& whole, const Expr& part, const Expr& position) {
  if (bits_of(part->type) == bits_of(whole->type)) return to_bits(part);
  const Expr mask = shift_left(integer((int64_t{1} << bits_of(part->type)) - 1, whole->type), position);
  return joined(binary(Op::BitAnd, whole, unary(Op::BitNot, mask)),
                shift_left(cast(whole->type, to_bits(part)), position));
}

spv::Op native_atomic(Atomic::Kind kind, DType type, const Target& target) {
  if (bits_of(type) < kWordBits) return OpNop;
  if (kind == Atomic::Kind::Load) return OpAtomicLoad;
  if (kind == Atomic::Kind::Store) return OpAtomicStore;
  if (is_float(type)) {
    return kind == Atomic::Kind::Add && type == DType::Float32 && target.shaders.float_atomics ? OpAtomicFAddEXT
                                                                                               : OpNop;
  }
  switch (kind) {
    case Atomic::Kind::Max: return is_signed(type) ? OpAtomicSMax : OpAtomicUMax;
    case Atomic::Kind::Min: return is_signed(type) ? OpAtomicSMin : OpAtomicUMin;
    case Atomic::Kind::BitAnd: return OpAtomicAnd;
    case Atomic::Kind::BitOr: return OpAtomicOr;
    default: return OpAtomicIAdd;
  }
}

}  // namespace

Writer::Unit Writer::Unit::of_bytes(int64_t bytes) {
  return bytes < 4 ? Unit{unsigned_of(static_cast<int>(8 * bytes))}
                   : Unit{DType::UInt32, static_cast<uint32_t>(bytes / 4)};
}

Id Writer::pointer_at(const Expr& address, const Unit& unit, bool is_constant) {
  constexpr auto kStorage = spv::StorageClass::PhysicalStorageBuffer;
  if (unit.bytes() == 1) out_.require(Capability::StorageBuffer8BitAccess);
  if (unit.bytes() == 2) out_.require(Capability::StorageBuffer16BitAccess);
  const Id type = type_of(unit);
  if (!is_constant) return out_.define(OpConvertUToPtr, out_.pointer_type(kStorage, type), {value(address)});
  // Only a member of a block can be declared constant.
  Id& view = constant_views_[type.number];
  if (!view) {
    view = block_type({{type, 0}});
    out_.write(OpMemberDecorate, {view, 0, spv::Decoration::NonWritable}, Assembler::Section::Decorations);
  }
  const Id whole = out_.define(OpConvertUToPtr, out_.pointer_type(kStorage, view), {value(address)});
  return out_.define(OpAccessChain, out_.pointer_type(kStorage, type), {whole, out_.word(0)});
}

/// Terms that are constants once loops are unrolled are added after widening, where they fold into the instruction.
Expr Writer::address_of(const Buffer& tensor, const Expr& index, int64_t bytes) const {
  Expr varying = like(index, 0);
  Expr fixed = integer(0, DType::Int64);
  for (Exprs terms{index}; !terms.empty();) {
    const Expr term = terms.back();
    terms.pop_back();
    if (term->op == Op::Add) {
      terms.insert(terms.end(), term->operands.rbegin(), term->operands.rend());
      continue;
    }
    bool varies = term->reads_memory;
    walk(term, [&](const Expr& node) {
      varies = varies || (node->op == Op::Variable && !unrolled_.contains(node->integer));
    });
    if (varies) varying = varying + term;
    if (!varies) fixed = fixed + cast(DType::Int64, term);
  }
  return addresses_.at(tensor) + cast(DType::UInt64, cast(DType::Int64, varying) * bytes) +
         cast(DType::UInt64, fixed * bytes);
}

Id Writer::pointer(const Buffer& buffer, const Unit& unit, const Expr& index) {
  const Buffer& owner = root(buffer);
  const int64_t bytes = unit.bytes();
  if (owner->scope == Scope::Global) {
    touched_written_ = touched_written_ || written_.contains(owner);
    return pointer_at(address_of(owner, index, bytes), unit, loads_may_move_ && is_constant(owner));
  }

  constexpr auto kStorage = spv::StorageClass::Workgroup;
  if (owner->offset < 0) internal_error(text("`{}` has no place in shared memory", owner->name), where_);
  const Id type = type_of(unit);
  Id& view = shared_views_[type.number];
  if (!view) {
    out_.require(Capability::WorkgroupMemoryExplicitLayoutKHR, "SPV_KHR_workgroup_memory_explicit_layout");
    if (bytes == 1) out_.require(Capability::WorkgroupMemoryExplicitLayout8BitAccessKHR);
    if (bytes == 2) out_.require(Capability::WorkgroupMemoryExplicitLayout16BitAccessKHR);
    const Id length = out_.word(round_up(std::max<int64_t>(launch_.shared_bytes, 1), kWidestBytes) / bytes);
    const Id array = out_.define(OpTypeArray, {}, {type, length}, Assembler::Section::Globals);
    out_.decorate(array, {spv::Decoration::ArrayStride, unit.bytes()});
    view = global_variable(kStorage, block_type({{array, 0}}));
    out_.decorate(view, {spv::Decoration::Aliased});
  }
  return out_.define(OpAccessChain, out_.pointer_type(kStorage, type),
                     {view, out_.word(0), value(cast(DType::Int32, index) + owner->offset / bytes)});
}

Expr Writer::index_in(const Element& element, int bits) {
  if (!element.placed) internal_error(text("an element of `{}` has not been placed", element.buffer->name), where_);
  const Expr& index = element.indices.front();
  const int own = bits_of(element.buffer->type);
  // Divided term by term, the index stays a sum whose constant part folds into the instruction.
  return own >= bits ? index * (own / bits) : Facts().simplify(index / (bits / own));
}

bool Writer::is_constant(const Buffer& tensor) const {
  return !written_.contains(tensor) && !tensor->may_overlap && !tensor->at_address;
}

Operands Writer::access(const Buffer& buffer, uint32_t alignment) {
  using Mask = spv::MemoryAccessMask;
  if (buffer->scope == Scope::Shared) return {{Mask::NonPrivatePointer, "NonPrivatePointer"}};
  if (is_constant(root(buffer))) return {{Mask::Aligned, "Aligned"}, alignment};
  touched_written_ = true;
  return {{Mask::Aligned | Mask::NonPrivatePointer, "Aligned|NonPrivatePointer"}, alignment};
}

Id Writer::load_memory(const Buffer& buffer, const Unit& unit, const Expr& index) {
  Operands operands = access(buffer, unit.bytes());
  operands.insert(operands.begin(), pointer(buffer, unit, index));
  return out_.define(OpLoad, type_of(unit), operands);
}

void Writer::store_memory(const Buffer& buffer, const Unit& unit, const Expr& index, Id stored) {
  Operands operands = access(buffer, unit.bytes());
  operands.insert(operands.begin(), {pointer(buffer, unit, index), stored});
  out_.write(OpStore, operands);
}

Id Writer::cell(const Registers& registers, const Expr& index) {
  if (!registers.is_array) return registers.variable;
  return out_.define(OpAccessChain, out_.pointer_type(spv::StorageClass::Function, type_of(registers.cell)),
                     {registers.variable, value(cast(DType::Int32, index))});
}

Expr Writer::load_local(const Buffer& buffer, DType type, const Expr& index) {
  const Registers& registers = registers_.at(root(buffer));
  const auto read = [&](const Expr& at) {
    return held(out_.define(OpLoad, type_of(registers.cell), {cell(registers, at)}), registers.cell);
  };
  const int bits = bits_of(type);
  const int cell_bits = bits_of(registers.cell);
  if (bits == cell_bits) return reinterpret(type, read(index));
  const Expr at = held(index);
  if (bits < cell_bits) {
    const int parts = cell_bits / bits;
    return from_bits(type, shift_right(to_bits(read(at / parts)), at % parts * bits));
  }
  Expr whole = integer(0, unsigned_of(bits));
  for (int part = 0; part < bits / cell_bits; ++part) {
    whole =
        joined(whole, shift_left(cast(whole->type, to_bits(read(at * (bits / cell_bits) + part))), part * cell_bits));
  }
  return reinterpret(type, whole);
}

void Writer::store_local(const Buffer& buffer, const Expr& index, const Expr& stored) {
  const Registers& registers = registers_.at(root(buffer));
  const auto set = [&](const Expr& at, const Expr& contents) {
    const Id id = value(reinterpret(registers.cell, contents));
    out_.write(OpStore, {cell(registers, at), id});
  };
  const int bits = bits_of(stored->type);
  const int cell_bits = bits_of(registers.cell);
  if (bits == cell_bits) return set(index, stored);
  const Expr at = held(index);
  if (bits < cell_bits) {
    const int parts = cell_bits / bits;
    return set(at / parts,
               with_part(load_local(buffer, unsigned_of(cell_bits), at / parts), stored, at % parts * bits));
  }
  const Expr whole = held(to_bits(stored));
  for (int part = 0; part < bits / cell_bits; ++part) {
    set(at * (bits / cell_bits) + part, from_bits(registers.cell, shift_right(whole, part * cell_bits)));
  }
}

Expr Writer::load_element(const Element& element) {
  const Buffer& buffer = element.buffer;
  const DType type = buffer->type;
  const Expr index = index_in(element, bits_of(type));
  if (buffer->tiles) {
    const Id component = out_.define(OpLoad, component_type(buffer), {own_element(element)});
    return held(
        component_type(buffer) == type_of(type) ? component : out_.define(OpBitcast, type_of(type), {component}), type);
  }
  if (buffer->scope == Scope::Local) return load_local(buffer, type, index);
  const DType kept = stored_as(type);
  return reinterpret(type, held(load_memory(buffer, {kept}, index), kept));
}

void Writer::write(const Store& store) {
  const Buffer& buffer = store.to.buffer;
  const DType type = buffer->type;
  const Expr stored = held(store.value);
  const Expr index = index_in(store.to, bits_of(type));
  if (buffer->tiles) {
    const Id wanted = component_type(buffer);
    const Id component = wanted == type_of(type) ? value(stored) : out_.define(OpBitcast, wanted, {value(stored)});
    out_.write(OpStore, {own_element(store.to), component});
  } else if (buffer->scope == Scope::Local) {
    store_local(buffer, index, stored);
  } else {
    store_memory(buffer, {stored_as(type)}, index, value(reinterpret(stored_as(type), stored)));
  }
}

void Writer::write(const Allocate& allocate) {
  const Buffer& buffer = allocate.buffer;
  if (allocate.address) {
    addresses_[buffer] = held(cast(DType::UInt64, allocate.address));
    return;
  }
  if (buffer->tiles) return allocate_tiles(buffer);
  // Narrow elements that arrive in words stay in words, so that a copy through registers never unpacks them.
  const bool packs = bits_of(buffer->type) < kWordBits && moved_in_words_.contains(buffer);
  const DType type = packs ? DType::UInt32 : buffer->type;
  const int64_t cells = ceil_divide(storage_bytes(buffer), bytes_of(type));
  const Id whole = cells > 1 ? out_.intern(OpTypeArray, {}, {type_of(type), out_.word(cells)}) : type_of(type);
  const Id variable = out_.local_variable(whole);
  registers_[buffer] = {variable, type, cells > 1};
  // Storing a part of a cell reads the rest.
  if (type != buffer->type) out_.write(OpStore, {variable, out_.intern(OpConstantNull, whole)});
}

void Writer::write(const Move& move) {
  if (move.instruction != CopyInstruction::Vector || move.adds) internal_error("SPIR-V lacks this move", where_);
  const bool loads = move.to.buffer->scope == Scope::Local;
  const Element& own = loads ? move.to : move.from;
  const Element& memory = loads ? move.from : move.to;
  const int bits = move.count * bits_of(memory.buffer->type);
  const Unit unit = Unit::of_bytes(bits / 8);
  const Expr first = held(index_in(own, bits_of(unit.type)));
  const Id whole = loads ? load_memory(memory.buffer, unit, index_in(memory, bits)) : Id();
  Operands parts;
  for (uint32_t lane = 0; lane < unit.lanes; ++lane) {
    const Expr index = first + static_cast<int>(lane);
    if (loads) {
      const Id part = unit.lanes == 1 ? whole : out_.define(OpCompositeExtract, type_of(unit.type), {whole, lane});
      store_local(own.buffer, index, held(part, unit.type));
    } else {
      parts.emplace_back(value(load_local(own.buffer, unit.type, index)));
    }
  }
  if (loads) return;
  store_memory(memory.buffer, unit, index_in(memory, bits),
               unit.lanes == 1 ? Id{parts[0].words[0]} : out_.define(OpCompositeConstruct, type_of(unit), parts));
}

Operands Writer::atomic_operands(const Buffer& buffer, Id at, MemoryOrder order, bool reads, bool writes) {
  const bool acquires = reads && order != MemoryOrder::Relaxed && order != MemoryOrder::Release;
  const bool releases = writes && order != MemoryOrder::Relaxed && order != MemoryOrder::Acquire;
  Semantics semantics = Semantics::MaskNone;
  if (acquires || releases) {
    semantics = Semantics::UniformMemory | Semantics::WorkgroupMemory |
                (!releases  ? Semantics::Acquire
                 : acquires ? Semantics::AcquireRelease
                            : Semantics::Release);
    if (acquires) semantics = semantics | Semantics::MakeVisible;
    if (releases) semantics = semantics | Semantics::MakeAvailable;
  }
  return {at, scope(buffer->scope == Scope::Shared ? spv::Scope::Workgroup : spv::Scope::QueueFamily),
          out_.word(static_cast<uint32_t>(semantics))};
}

Expr Writer::exchange(const Element& element, MemoryOrder order, const std::function<Expr(const Expr&)>& change) {
  const Buffer& buffer = element.buffer;
  const int bits = bits_of(buffer->type);
  const DType word = unsigned_of(std::max(bits, kWordBits));
  const int parts = bits_of(word) / bits;
  if (word == DType::UInt64) out_.require(Capability::Int64Atomics);
  // A global tensor may start in the middle of a word, so there the elements are counted from the address 0.
  Expr index = index_in(element, bits);
  const bool by_address = buffer->scope == Scope::Global && parts > 1;
  if (by_address) {
    const Expr start = cast(DType::Int64, addresses_.at(root(buffer)));
    index = cast(DType::Int64, index) + (bits < 8 ? start * 2 : start / (bits / 8));
    touched_written_ = true;
  }
  index = held(index);
  const Id at = by_address ? pointer_at(index / parts * 4, {word}) : pointer(buffer, {word}, index / parts);
  const Expr position = held(index % parts * bits);

  const Id type = type_of(word);
  const Id seen = out_.local_variable(type);
  out_.write(OpStore,
             {seen, out_.define(OpAtomicLoad, type, atomic_operands(buffer, at, MemoryOrder::Relaxed, true, false))});
  Expr old;
  const auto attempt = [&] {
    const Expr expected = held(out_.define(OpLoad, type, {seen}), word);
    old = held(from_bits(buffer->type, shift_right(expected, position)));
    Operands operands = atomic_operands(buffer, at, order, true, true);
    operands.insert(operands.end(), {out_.word(0), value(with_part(expected, change(old), position)), value(expected)});
    const Id found = out_.define(OpAtomicCompareExchange, type, operands);
    out_.write(OpStore, {seen, found});
    return value(binary(Op::NotEqual, held(found, word), expected));
  };
  loop(
      {spv::LoopControlMask::MaskNone, "None"}, attempt, [] {}, [] {});
  return old;
}

void Writer::write(const Atomic& atomic) {
  const Buffer& buffer = atomic.at.buffer;
  const DType type = buffer->type;
  const Expr operand = atomic.value ? held(atomic.value) : Expr();
  const spv::Op op = native_atomic(atomic.kind, type, target_);
  Expr old;
  if (op == OpNop) {
    old = exchange(atomic.at, atomic.order, [&](const Expr& found) { return updated(atomic.kind, found, operand); });
  } else {
    const DType word = op == OpAtomicFAddEXT ? type : unsigned_of(bits_of(type));
    if (op == OpAtomicFAddEXT) out_.require(Capability::AtomicFloat32AddEXT, "SPV_EXT_shader_atomic_float_add");
    if (word == DType::UInt64) out_.require(Capability::Int64Atomics);
    const Id at = pointer(buffer, {word}, index_in(atomic.at, bits_of(type)));
    Operands operands = atomic_operands(buffer, at, atomic.order, op != OpAtomicStore, op != OpAtomicLoad);
    if (operand) operands.emplace_back(value(reinterpret(word, operand)));
    if (op == OpAtomicStore) return out_.write(op, operands);
    old = reinterpret(type, held(out_.define(op, type_of(word), operands), word));
  }
  if (atomic.previous) variables_[atomic.previous->integer] = value(old);
}

}  // namespace tegula::spirv
