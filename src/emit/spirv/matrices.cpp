// Cooperative matrices. The KHR and NV extensions differ in their opcodes and in the order of a few operands.
#include "analysis/facts.h"
#include "emit/spirv/expand.h"
#include "emit/spirv/writer.h"
#include "target/opaque_units.h"

namespace tegula::spirv {
namespace {

const MatrixTiles& facts_of(const Buffer& array) {
  if (!array->tiles || array->tiles->unit == nullptr)
    internal_error(text("`{}` belongs to no matrix unit", array->name));
  return *array->tiles;
}

bool is_khr(const Buffer& array) { return facts_of(array).unit->family == MatrixUnit::Family::CooperativeKhr; }

int own_elements(const Buffer& array) {
  const MatrixTiles& facts = facts_of(array);
  return facts.rows() * facts.columns() / facts.unit->threads;
}

}  // namespace

/// Unlike other integers, a matrix's say whether they are signed: drivers match them against their tables.
Id Writer::component_type(const Buffer& array) {
  if (array->type == DType::BFloat16) {
    out_.require(spv::Capability::BFloat16TypeKHR, "SPV_KHR_bfloat16");
    out_.require(spv::Capability::BFloat16CooperativeMatrixKHR);
    return out_.intern(OpTypeFloat, {}, {16, {spv::FPEncoding::BFloat16KHR, "BFloat16KHR"}});
  }
  const Id plain = type_of(array->type);
  return is_signed(array->type) ? out_.intern(OpTypeInt, {}, {static_cast<uint32_t>(bits_of(array->type)), 1}) : plain;
}

Id Writer::matrix_type(const Buffer& array) {
  const MatrixTiles& facts = facts_of(array);
  Operands operands{component_type(array), scope(spv::Scope::Subgroup), out_.word(facts.rows()),
                    out_.word(facts.columns())};
  if (!is_khr(array)) {
    out_.require(spv::Capability::CooperativeMatrixNV, "SPV_NV_cooperative_matrix");
    return out_.intern(OpTypeCooperativeMatrixNV, {}, operands);
  }
  using Use = spv::CooperativeMatrixUse;
  const Use use = facts.role == MatrixTiles::Role::Left    ? Use::MatrixAKHR
                  : facts.role == MatrixTiles::Role::Right ? Use::MatrixBKHR
                                                           : Use::MatrixAccumulatorKHR;
  operands.emplace_back(out_.word(static_cast<uint32_t>(use)));
  out_.require(spv::Capability::CooperativeMatrixKHR, "SPV_KHR_cooperative_matrix");
  return out_.intern(OpTypeCooperativeMatrixKHR, {}, operands);
}

void Writer::allocate_tiles(const Buffer& array) {
  const MatrixTiles& facts = facts_of(array);
  const int64_t count = volume(constant_shape(array)) / (int64_t{facts.rows()} * facts.columns());
  const Id type = matrix_type(array);
  registers_[array] = {out_.local_variable(out_.intern(OpTypeArray, {}, {type, out_.word(count)})), array->type, true};
  const bool is_probed =
      facts.role == MatrixTiles::Role::Left ? facts.unit->a.registers.has_value() : facts.unit->probed;
  if (is_probed || !used_by_element_.contains(array)) return;
  // Only the driver knows this number, and it folds the test away.
  const Id length =
      out_.define(is_khr(array) ? OpCooperativeMatrixLengthKHR : OpCooperativeMatrixLengthNV, out_.word_type(), {type});
  write(Assert{equal(held(length, DType::Int32), own_elements(array)),
               "this driver does not spread an accumulator evenly over a subgroup; use the target vulkan+fma"});
}

Id Writer::tile(const Element& element) {
  return out_.define(OpAccessChain, out_.pointer_type(spv::StorageClass::Function, matrix_type(element.buffer)),
                     {registers_.at(element.buffer).variable, value(cast(DType::Int32, element.indices.front()))});
}

Id Writer::load_tile(const Element& element) {
  return out_.define(OpLoad, matrix_type(element.buffer), {tile(element)});
}

Id Writer::own_element(const Element& element) {
  const Buffer& array = element.buffer;
  const Expr index = held(cast(DType::Int32, element.indices.front()));
  return out_.define(
      OpAccessChain, out_.pointer_type(spv::StorageClass::Function, component_type(array)),
      {registers_.at(array).variable, value(index / own_elements(array)), value(index % own_elements(array))});
}

/// The pointer, the stride, the order and the access. Pointing at the widest unit that the alignment allows tells the
/// driver that it may use wide loads.
template <class Transfer>
Operands Writer::memory_operands(const Transfer& transfer) {
  const Buffer& array = transfer.tile.buffer;
  const Buffer& memory = transfer.start.buffer;
  const MatrixTiles& tiles = facts_of(array);
  const int bytes = tile_alignment(*tiles.unit, array->type, transfer.column_major ? tiles.rows() : tiles.columns());
  const Unit unit = Unit::of_bytes(bytes);
  const Id start = pointer(memory, unit, index_in(transfer.start, 8 * bytes));
  const Id stride = value(cast(DType::Int32, index_in({memory, {transfer.stride}, true}, 8 * bytes)));
  Operands operands = access(memory, bytes);
  if (is_khr(array)) {
    using Order = spv::CooperativeMatrixLayout;
    const Order order = transfer.column_major ? Order::ColumnMajorKHR : Order::RowMajorKHR;
    operands.insert(operands.begin(), {start, out_.word(static_cast<uint32_t>(order)), stride});
  } else {
    operands.insert(operands.begin(), {start, stride, value(boolean(transfer.column_major))});
  }
  return operands;
}

void Writer::write(const MatrixFill& fill) {
  const Buffer& array = fill.tile.buffer;
  Id component = value(fill.value);
  if (component_type(array) != type_of(array->type))
    component = out_.define(OpBitcast, component_type(array), {component});
  out_.write(OpStore, {tile(fill.tile), out_.define(OpCompositeConstruct, matrix_type(array), {component})});
}

void Writer::write(const MatrixLoad& transfer) {
  const Buffer& array = transfer.tile.buffer;
  const Id loaded = out_.define(is_khr(array) ? OpCooperativeMatrixLoadKHR : OpCooperativeMatrixLoadNV,
                                matrix_type(array), memory_operands(transfer));
  out_.write(OpStore, {tile(transfer.tile), loaded});
}

void Writer::write(const MatrixStore& transfer) {
  Operands operands = memory_operands(transfer);
  operands.insert(operands.begin() + 1, load_tile(transfer.tile));
  out_.write(is_khr(transfer.tile.buffer) ? OpCooperativeMatrixStoreKHR : OpCooperativeMatrixStoreNV, operands);
}

void Writer::write(const MatrixMultiply& product) {
  const Buffer& sums = product.c.buffer;
  Operands operands{load_tile(product.a.start), load_tile(product.b.start),
                    load_tile(product.addend.value_or(product.c))};
  if (is_khr(sums) && is_signed(sums->type)) {
    using Mask = spv::CooperativeMatrixOperandsMask;
    Mask mask = Mask::MatrixCSignedComponentsKHR | Mask::MatrixResultSignedComponentsKHR;
    std::string names = "MatrixCSignedComponentsKHR|MatrixResultSignedComponentsKHR";
    if (is_signed(product.a.start.buffer->type)) {
      mask = mask | Mask::MatrixASignedComponentsKHR | Mask::MatrixBSignedComponentsKHR;
      names += "|MatrixASignedComponentsKHR|MatrixBSignedComponentsKHR";
    }
    operands.emplace_back(mask, names);
  }
  const Id result = out_.define(is_khr(sums) ? OpCooperativeMatrixMulAddKHR : OpCooperativeMatrixMulAddNV,
                                matrix_type(sums), operands);
  out_.write(OpStore, {tile(product.c), result});
}

}  // namespace tegula::spirv
