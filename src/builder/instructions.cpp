#include "builder/instructions.h"

#include "ir/print.h"
#include "target/units.h"

namespace tegula::builder {
namespace {

void require_warps(Builder& builder) {
  constexpr const char* kOperation = "a matrix instruction";
  builder.require_team(kOperation);
  if (const int threads = builder.launch(kOperation).threads; threads % kLanes != 0) {
    throw Error(builder.where, "matrix instructions need whole warps of {} threads, but the block has {}", kLanes,
                threads);
  }
}

Element start_of(Builder& builder, const Operand& point) {
  if (const DType type = declared_type(point.buffer); bits_of(type) < 8 || type == DType::Bool) {
    throw UnsupportedError(builder.where, "a matrix instruction cannot take `{}`, which holds {}", point.name(),
                           name_of(type));
  }
  return {point.buffer, resolve_starts(builder, point.buffer, point.starts, Exprs(point.starts.size(), 1))};
}

/// The first of `count` elements of `type` that lie at a point of a local array.
Element registers_at(Builder& builder, const Operand& point, DType type, int64_t count) {
  const Buffer& array = point.buffer;
  if (array->scope != Scope::Local || builder.notes.tiles.contains(root(array))) {
    throw Error(builder.where, "a matrix instruction works on a thread's own array, and `{}` is none", array->name)
        .hint("make it with T.alloc_local, or use T.gemm on fragments");
  }
  const Shape shape = constant_shape(array);
  const Expr index = cast(DType::Int32, row_major(start_of(builder, point).indices, shape));
  const Expr byte = index * bytes_of(array->type);
  const int64_t bytes = volume(shape) * bytes_of(array->type);
  const int64_t needed = count * bytes_of(type);
  const Interval range = builder.facts().bounds(byte);
  const int alignment = std::max(kRegisterBytes, bytes_of(type));
  if (builder.top().reachable &&
      (range.least < 0 || range.most > bytes - needed || !builder.facts().divisible(byte, alignment))) {
    throw Error(builder.where,
                "the instruction takes {} bytes of `{}` from element `{}`, which are not sure to be whole registers "
                "among its {} bytes",
                needed, array->name, to_string(index), bytes);
  }
  const bool is_plain = array->type == type && shape.size() == 1;
  return {is_plain ? array : flat_view(array, type, bytes / bytes_of(type)),
          {builder.facts().simplify(byte / bytes_of(type))},
          true};
}

}  // namespace

void multiply_registers(Builder& builder, int m, int k, const Operand& a, DType a_type, const Operand& b, DType b_type,
                        const Operand& c, DType c_type) {
  require_warps(builder);
  const MatrixUnit* unit = find_mma_sync(k, {a_type, b_type, c_type});
  if (unit == nullptr || unit->m != m) {
    throw UnsupportedError(builder.where, "no supported mma.sync of the shape m{}n8k{} multiplies {} by {} into {}", m,
                           k, name_of(a_type), name_of(b_type), name_of(c_type))
        .hint("use m16n8k16 for 16-bit types, m16n8k32 for 8-bit ones, m16n8k8 for float32 and m8n8k4 for float64");
  }
  builder.emit({MatrixMultiply{.n = unit->n,
                               .a = {registers_at(builder, a, a_type, m * k / kLanes)},
                               .b = {registers_at(builder, b, b_type, unit->n * k / kLanes)},
                               .c = registers_at(builder, c, c_type, m * unit->n / kLanes),
                               .accumulate = boolean(true),
                               .k = k},
                builder.where});
}

void move_matrix_rows(Builder& builder, const Operand& row, const Operand& registers, int count, bool transposed,
                      bool stores) {
  require_warps(builder);
  const SourceLocation& where = builder.where;
  const DType type = row.buffer->type;
  if (row.buffer->scope != Scope::Shared) {
    throw Error(where, "the rows of a matrix copy must be in shared memory, and `{}` is not", row.name());
  }
  if (count != 1 && count != 2 && count != 4)
    throw Error(where, "a matrix copy moves 1, 2 or 4 matrices, not {}", count);
  if (bytes_of(type) > (transposed ? 2 : kRegisterBytes)) {
    throw Error(where, "this matrix copy would split the elements of `{}`, which are {}", row.name(), name_of(type))
        .hint("view it as a 16-bit type, with T.view");
  }
  const int elements = count * kRegisterBytes / bytes_of(type);
  const Element shared = start_of(builder, row);
  const Element own = registers_at(builder, registers, type, elements);
  const CopyInstruction load = transposed ? CopyInstruction::MatrixLoadTransposed : CopyInstruction::MatrixLoad;
  const CopyInstruction store = transposed ? CopyInstruction::MatrixStoreTransposed : CopyInstruction::MatrixStore;
  builder.emit({stores ? Move{store, shared, own, elements} : Move{load, own, shared, elements}, where});
}

}  // namespace tegula::builder
