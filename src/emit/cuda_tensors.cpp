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

/// All of it but the bytes that scales are taken from.
uint32_t instruction_descriptor(const MatrixMultiply& product) {
  constexpr uint32_t kPowersOfTwo = 1 << 23;
  const uint32_t sums = is_float(product.c.buffer->type) ? 1 : 2;
  return (product.scales.empty() ? sums << 4 : kPowersOfTwo) | type_code(product.a.start.buffer->type) << 7 |
         type_code(product.b.start.buffer->type) << 10 | uint32_t{!product.a.k_major} << 15 |
         uint32_t{!product.b.k_major} << 16 | static_cast<uint32_t>(product.n / 8) << 17 |
         static_cast<uint32_t>(product.m / 16) << 24;
}

/// All of a shared operand's descriptor but its address.
uint64_t descriptor_fields(const MatrixMultiply::Operand& operand) {
  const int swizzle = root(operand.start.buffer)->placement.swizzle_bytes;
  const uint64_t mode = swizzle == 128 ? 2 : swizzle == 64 ? 4 : swizzle == 32 ? 6 : 0;
  const auto chunks = [](int64_t bytes) { return static_cast<uint64_t>(bytes / Placement::kChunkBytes); };
  return chunks(operand.leading_bytes) << 16 | chunks(operand.stride_bytes) << 32 | uint64_t{1} << 46 | mode << 61;
}

}  // namespace

void CudaPrinter::allocate_tensors() {
  const FreeTensors* allocation = nullptr;
  walk(body_, [&](const Stmt& stmt) { allocation = stmt.is<FreeTensors>() ? stmt.as<FreeTensors>() : allocation; });
  if (!allocation) return;
  sharing_blocks_ = allocation->paired ? 2 : 1;
  const std::string slot = place(allocation->slot);
  if (allocation->paired) {
    // The two blocks allocate together, so each must know that the other has started.
    print_node(ClusterStep{ClusterStep::Kind::ArriveRelaxed});
    print_node(ClusterStep{ClusterStep::Kind::Wait});
  }
  line(text("if (tg::warp_index() == 0) tg::allocate_tensor<{}, {}>({});", allocation->columns, sharing_blocks_, slot));
  invoke("tg::fence_before_sync");
  invoke("tg::sync_block");
  invoke("tg::fence_after_sync");
  for (const Buffer& buffer : buffers_in(body_)) {
    if (buffer->scope == Scope::Tensor)
      line(text("const tg::u32 {} = tg::tensor_address({}) + {};", declare(buffer), slot, buffer->offset));
  }
}

void CudaPrinter::print_node(const FreeTensors& free) {
  line(text("tg::free_tensor<{}, {}>(tg::tensor_address({}));", free.columns, sharing_blocks_, place(free.slot)));
}

std::string CudaPrinter::cell_address(const Element& cell) {
  const Expr& offset = cell.indices.front();
  return offset.is(0) ? name(cell.buffer) : text("{} + {}", name(cell.buffer), print(offset, Level::Product));
}

void CudaPrinter::print_node(const TensorMove& move) {
  invoke(prelude_.function_for(move), {place(move.registers), cell_address(move.cells)});
}

std::string CudaPrinter::tensor_factor(const MatrixMultiply::Operand& operand) {
  if (operand.start.buffer->scope == Scope::Tensor) return cell_address(operand.start);
  return text("tg::descriptor<{:#018x}>({}, {})", descriptor_fields(operand), pointer(operand.start.buffer),
              print(chunk_of(operand.start)));
}

void CudaPrinter::print_node(const TensorSpread& spread) {
  const MatrixMultiply::Operand rows{.start = spread.from, .stride_bytes = Placement::kLineBytes};
  invoke(text("tg::spread_scales<{}>", sharing_blocks_), {cell_address(spread.to), tensor_factor(rows)});
}

void CudaPrinter::arrive_after_products(const Arrive& arrive) {
  invoke(arrive.paired ? "tg::arrive_in_pair" : text("tg::arrive_after_products<{}>", sharing_blocks_),
         {operand_place(arrive.barrier)});
}

void CudaPrinter::multiply_in_tensor_memory(const MatrixMultiply& product) {
  std::string instruction = text("{:#010x}", instruction_descriptor(product));
  if (!product.scales.empty()) {
    const std::string of_a = print(product.scale_bytes[0], Level::Sum);
    instruction += text(" | {} << 29 | {} << 4", of_a, print(product.scale_bytes[1], Level::Sum));
  }
  std::vector<std::string> arguments{cell_address(product.c), tensor_factor(product.a), tensor_factor(product.b),
                                     instruction, print(product.accumulate)};
  for (const Element& scales : product.scales) arguments.push_back(cell_address(scales));
  invoke(prelude_.tensor_product(product, sharing_blocks_), arguments);
}

}  // namespace tegula
