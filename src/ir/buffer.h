#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/expr.h"
#include "layout/layout.h"
#include "layout/placement.h"
#include "support/error.h"

namespace tegula {

enum class Scope : uint8_t {
  Global,    ///< A parameter, a workspace, or a tensor that an Allocate puts at an address.
  Shared,    ///< One for the block.
  Fragment,  ///< One for the block, spread over its threads' registers.
  Local,     ///< One for each thread, made by an Allocate. A mutable variable is one with shape (1).
  Tensor,    ///< One for the block, in tensor memory. Only a matrix unit and a TensorCopy reach it.
};

/// A user's one-to-one function from an index to an offset.
struct IndexMap {
  std::vector<Var> axes;
  Expr offset;
  int64_t size = 0;  ///< The largest offset plus one.
};

struct MatrixUnit;

/// What is known of an array of matrix tiles, of which each warp has its own.
struct MatrixTiles {
  enum class Role : uint8_t { Left, Right, Accumulator };

  Role role = Role::Accumulator;
  /// The shape of the products that it takes part in. The extent that its own tiles lack is 0 if nothing gives it.
  int m = 0, n = 0, k = 0;
  bool column_major = false;  ///< Left and Right: the order in which every load reads memory.
  /// Set by `lower_matrix_operations` on the arrays that it leaves to the emitter, whose unit is opaque.
  const MatrixUnit* unit = nullptr;

  int rows() const { return role == Role::Right ? k : m; }
  int columns() const { return role == Role::Left ? k : n; }
};

/// An allocation and the facts about it. Shared buffers and fragments belong to the launch that names them, and need
/// no statement. A pass adds a fact by making a changed copy (`changed`) and replacing the buffer (`replace_buffers`).
struct BufferNode {
  std::string name;  ///< As the user wrote it: neither unique nor safe to print as code.
  DType type = DType::Float32;
  Scope scope = Scope::Global;
  Exprs shape;    ///< At least one axis. Constant, except in a global tensor.
  Exprs strides;  ///< Global only, in elements; empty if dense and row-major.
  SourceLocation where;

  /// Set in a view: the buffer, never itself a view, whose bytes it sees in row-major order. A view has its base's
  /// scope, and the facts below are read from the base.
  Buffer base;

  Expr outside;              ///< Global: the constant that a read outside gives; null for zero.
  bool may_overlap = false;  ///< Global: it may share memory with other such tensors.
  bool at_address = false;   ///< Global: made by an Allocate.
  int alignment = 1;         ///< Global: bytes that the address is known to be a multiple of.
  bool small = false;        ///< Global: every offset is known to fit in 32 bits.

  std::optional<IndexMap> order;  ///< Shared: the user's layout, which overrides `placement`.
  Placement placement;            ///< Shared.
  int64_t offset = -1;            ///< Once planned. Shared: bytes into the block's memory. Tensor: columns.
  /// Shared: set if the elements (UInt64) are phase barriers, to the arrivals that complete a phase of each.
  std::vector<int> arrivals;
  bool in_ring = false;  ///< Shared: it is a ring, whose first axis counts slots.

  /// Fragment: the user's annotation, later the inferred layout. It has the buffer's shape.
  std::optional<Layout> layout;
  /// Fragment: each holder of an element keeps a partial result of its own. It is only filled with an identity, then
  /// changed by Update, then read after a Combine.
  bool partial = false;

  /// Local: set if only matrix operations touch it. Its shape is then (tiles * rows * columns), and it has no views.
  /// A GEMM's opaque accumulator has it too, first as a fragment. Its loads and stores count a thread's own elements,
  /// tile after tile, in an order within each tile that only the device knows.
  std::optional<MatrixTiles> tiles;

  int64_t id = 0;  ///< Unique, in order of creation; set by `make_buffer`.

  /// Shared: whatever made it also orders the accesses to it, so it needs no automatic barrier.
  bool self_ordered = false;
  /// Local: it is loaded from global memory ahead of the test that decides whether the program reads there at all.
  bool speculative = false;

  /// Not Global: the 4-bit type that the user declared, whose values it keeps in a wider type, one in each element.
  std::optional<DType> narrowed;
  int loops_around = 0;  ///< Shared and Fragment: the serial loops around its allocation in the user's source.
  bool asks_for_tensor_memory = false;  ///< Shared: the user allocated it there, which is a hint.
};

Buffer make_buffer(BufferNode node);
/// A buffer of constant shape.
Buffer make_buffer(std::string name, DType type, Scope scope, const Shape& shape, const SourceLocation& where = {});
/// A new buffer like `buffer`, after `change`.
Buffer changed(const Buffer& buffer, const std::function<void(BufferNode&)>& change);

/// The buffer that owns the storage.
inline const Buffer& root(const Buffer& buffer) { return buffer->base ? buffer->base : buffer; }
/// The extents of a buffer whose shape is constant.
Shape constant_shape(const Buffer& buffer);
/// A global tensor's strides, declared or dense, as Int64.
Exprs strides_of(const Buffer& buffer);
/// The bytes that a buffer of constant shape takes, with the padding of its `order`.
int64_t storage_bytes(const Buffer& buffer);

struct BufferOrder {
  bool operator()(const Buffer& a, const Buffer& b) const { return a->id < b->id; }
};

/// A box of a buffer, with one start and one constant extent for each of its axes.
struct Region {
  Buffer buffer;
  Exprs starts;
  Shape extents;

  static Region whole(const Buffer& buffer);
  bool is_whole() const;
  /// The extents other than 1, by which two regions pair up.
  Shape squeezed() const;
  /// The element at these coordinates, one for each of `squeezed()`.
  Element at(const Exprs& coordinates) const;
  /// The element at a row and a column of the last two axes.
  Element at(const Expr& row, const Expr& column) const;
};

/// The position of `indices` in a row-major array of `shape`, and the inverse.
Expr row_major(const Exprs& indices, const Shape& shape);
Exprs unravel(Expr position, const Shape& shape);

/// A view with one axis.
Buffer flat_view(const Buffer& buffer, DType type, const Expr& count);
Expr element_count(const Buffer& buffer);
/// Whether each index is within its axis.
Expr is_inside(const Element& element);

}  // namespace tegula
