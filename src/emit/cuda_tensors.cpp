// Blackwell's tensor memory. The descriptors are from the PTX ISA, "Matrix Descriptors" of tcgen05.
#include <cstdint>

#include "analysis/facts.h"
#include "emit/cuda_printer.h"
#include "support/text.h"

namespace tegula {
namespace {

/// Each kind of product numbers its own types.
uint32_t type_code(DType type) {
  if (type == DType::Float32) return 2;
  return type == DType::BFloat16 || type == DType::Float8E5M2 || type == DType::Int8 ? 1 : 0;
}

uint32_t instruction_descriptor(const MatrixMultiply& product) {
  const uint32_t sums = is_float(product.c.buffer->type) ? 1 : 2;
  return sums << 4 | type_code(product.a.start.buffer->type) << 7 | type_code(product.b.start.buffer->type) << 10 |
         uint32_t{!product.a.k_major} << 15 | uint32_t{!product.b.k_major} << 16 |
         static_cast<uint32_t>(product.n / 8) << 17 | static_cast<uint32_t>(product.m / 16) << 24;
}

/// All of a shared operand's descriptor but its address.
uint64_t descriptor_fields(const MatrixMultiply::Operand& operand) {
  const int swizzle = root(operand.start.buffer)->placement.swizzle_bytes;
  const uint64_t mode = swizzle == 128 ? 2 : swizzle == 64 ? 4 : 6;
  const auto chunks = [](int64_t bytes) { return static_cast<uint64_t>(bytes / Placement::kChunkBytes); };
  return chunks(operand.leading_bytes) << 16 | chunks(operand.stride_bytes) << 32 | uint64_t{1} << 46 | mode << 61;
}

}  // namespace

void CudaPrinter::allocate_tensors() {
  const FreeTensors* allocation = nullptr;
  walk(body_, [&](const Stmt& stmt) { allocation = stmt.is<FreeTensors>() ? stmt.as<FreeTensors>() : allocation; });
  if (!allocation) return;
  const std::string slot = place(allocation->slot);
  line(text("if (tg::warp_index() == 0) tg::allocate_tensor<{}>({});", allocation->columns, slot));
  invoke("tg::fence_before_sync");
  invoke("tg::sync_block");
  invoke("tg::fence_after_sync");
  for (const Buffer& buffer : buffers_in(body_)) {
    if (buffer->scope == Scope::Tensor)
      line(text("const tg::u32 {} = tg::tensor_address({}) + {};", declare(buffer), slot, buffer->offset));
  }
}

void CudaPrinter::print_node(const FreeTensors& free) {
  line(text("tg::free_tensor<{}>(tg::tensor_address({}));", free.columns, place(free.slot)));
}

std::string CudaPrinter::cell_address(const Element& cell) {
  const Expr& offset = cell.indices.front();
  return offset.is(0) ? name(cell.buffer) : text("{} + {}", name(cell.buffer), print(offset, Level::Product));
}

void CudaPrinter::print_node(const TensorMove& move) {
  invoke(prelude_.function_for(move), {place(move.registers), cell_address(move.cells)});
}

void CudaPrinter::multiply_in_tensor_memory(const MatrixMultiply& product) {
  const auto describe = [&](const MatrixMultiply::Operand& operand) {
    if (operand.start.buffer->scope == Scope::Tensor) return cell_address(operand.start);
    return text("tg::descriptor<{:#018x}>({}, {})", descriptor_fields(operand), pointer(operand.start.buffer),
                print(chunk_of(operand.start)));
  };
  invoke(prelude_.tensor_product(product),
         {cell_address(product.c), describe(product.a), describe(product.b),
          text("{:#010x}", instruction_descriptor(product)), print(product.accumulate)});
}

}  // namespace tegula
