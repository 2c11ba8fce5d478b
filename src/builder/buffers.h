// Making buffers, naming parts of them, and reading and writing their elements.
#pragma once

#include "builder/builder.h"

namespace tegula::builder {

/// One axis of a subscript: an index, or a slice whose missing bounds are null.
struct Subscript {
  Expr start;
  Expr stop;
  bool is_slice = false;
};

/// A buffer, a region of one or a point of one, as the user wrote it.
struct Operand {
  Buffer buffer;
  Exprs starts;
  Exprs extents;  ///< Null on an axis that has a single index.
  bool is_whole = false;

  static Operand whole(const Buffer& buffer);
  bool is_point() const;
  const std::string& name() const { return buffer->name; }
  /// The extents of the sliced axes.
  Exprs shape() const;
  /// The extents of all axes: 1 where there is a single index.
  Exprs box() const;
};

/// A global tensor, not yet part of any program.
Buffer make_tensor(const std::string& name, DType type, const Exprs& shape, const Exprs& strides,
                   const SourceLocation& where);
/// Makes `tensor` lie at an address that is known at run time.
Buffer place_tensor(Builder& builder, const Buffer& tensor, const Expr& address);
/// A Shared, Fragment or Local buffer.
Buffer allocate(Builder& builder, const std::string& name, DType type, Scope scope, const Exprs& shape);
/// The one element of a new Local buffer.
Element scratch(Builder& builder, const std::string& name, DType type);
Buffer make_view(Builder& builder, const std::string& name, const Operand& source, const Exprs& shape, DType type);
/// The element type that the user declared.
DType declared_type(const Buffer& buffer);

/// Indexes all axes of a buffer, or the sliced ones of a region. `builder` is null outside a trace.
Operand subscript(const Operand& operand, const std::vector<Subscript>& subscripts, const Builder* builder,
                  const SourceLocation& where);
/// `operand` with the bounds that it has now, whatever happens later to the memory that they read.
Operand pinned(Builder& builder, Operand operand);
/// Whether `position` is negative for certain, so that as an index it counts from the end.
bool is_negative(const Builder* builder, const Expr& position);
/// Counts from the end on each axis where the box with these extents provably lies before 0, and refuses one that
/// provably leaves a buffer that has no guard.
Exprs resolve_starts(Builder& builder, const Buffer& buffer, Exprs starts, const Exprs& extents);
/// The element that a point names, or the only one of a buffer.
Element element_at(Builder& builder, const Operand& operand, std::string_view operation);
/// The region that a tile operation works on. Its extents must be constants.
Region region_of(Builder& builder, const Operand& operand, std::string_view operation);
/// The axis that the user's `dim` names among `rank` axes of `operand`. A negative one counts from the end.
int axis_of(int dim, size_t rank, const Operand& operand, const SourceLocation& where);
/// The buffer of an operand that must be all of it.
Buffer whole_buffer(Builder& builder, const Operand& operand, std::string_view operation);

/// These take every element type, packed ones included, and convert.
Expr read(const Element& element, const SourceLocation& where);
Stmt write(Builder& builder, const Element& element, const Expr& value);
/// The user's `point = value`.
void store(Builder& builder, const Operand& point, const Expr& value);

}  // namespace tegula::builder
