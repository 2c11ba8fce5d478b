// WMMA. An array of tiles is a Local array in which each lane has a run of elements for each tile.
#include "emit/cuda_printer.h"

namespace tegula {
namespace {

/// Lanes hold each element of a Float16 operand twice.
int lane_elements(const Buffer& array) {
  const MatrixTiles& tiles = array->tiles.value();
  const int copies = tiles.role != MatrixTiles::Role::Accumulator && array->type == DType::Float16 ? 2 : 1;
  return copies * tiles.rows() * tiles.columns() / tiles.unit->threads;
}

}  // namespace

void CudaPrinter::allocate_tiles(const Buffer& array) {
  const MatrixTiles& tiles = array->tiles.value();
  const int64_t count = volume(constant_shape(array)) / tiles.rows() / tiles.columns();
  line(text("alignas(16) tg::Local<{}, {}> {};", storage_name(array->type), count * lane_elements(array),
            declare(array)));
}

std::string CudaPrinter::tile(const Element& element) {
  return place({element.buffer, {element.indices.front() * lane_elements(element.buffer)}, true});
}

void CudaPrinter::print_node(const MatrixFill& fill) {
  invoke(text("tg::wmma_fill<{}>", lane_elements(fill.tile.buffer)), {tile(fill.tile), print(fill.value)});
}

void CudaPrinter::print_node(const MatrixLoad& transfer) {
  const Buffer& array = transfer.tile.buffer;
  invoke(
      prelude_.wmma_transfer(array, lane_elements(array), transfer.start.buffer->scope, transfer.column_major, false),
      {tile(transfer.tile), place(transfer.start), print(cast(DType::Int32, transfer.stride))});
}

void CudaPrinter::print_node(const MatrixStore& transfer) {
  const Buffer& array = transfer.tile.buffer;
  if (array->tiles.value().role != MatrixTiles::Role::Accumulator) {
    throw UnsupportedError(location_, "WMMA can store only accumulators, and `{}` is an operand", array->name)
        .hint("use the target cuda without +wmma");
  }
  invoke(prelude_.wmma_transfer(array, lane_elements(array), transfer.start.buffer->scope, transfer.column_major, true),
         {tile(transfer.tile), place(transfer.start), print(cast(DType::Int32, transfer.stride))});
}

void CudaPrinter::multiply_tiles(const MatrixMultiply& product) {
  const Buffer& left = product.a.start.buffer;
  invoke(prelude_.wmma_product(product, lane_elements(left), lane_elements(product.c.buffer)),
         {tile(product.c), tile(product.a.start), tile(product.b.start), tile(product.addend.value_or(product.c))});
}

}  // namespace tegula
