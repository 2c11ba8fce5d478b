#include "builder/tiles.h"

#include <algorithm>
#include <utility>

#include "builder/copies.h"
#include "builder/reducers.h"
#include "builder/scalars.h"
#include "builder/threads.h"
#include "ir/loops.h"

namespace tegula::builder {
namespace {

bool is_float8(DType type) { return type == DType::Float8E4M3 || type == DType::Float8E5M2 || is_fnuz(type); }

/// The types that a product of `type` may be summed into.
std::vector<DType> accumulators_for(DType type) {
  if (type == DType::Float16) return {DType::Float32, DType::Float16};
  if (type == DType::BFloat16 || type == DType::Float32 || is_float8(type)) return {DType::Float32};
  if (type == DType::Int8 || type == DType::UInt8) return {DType::Int32};
  if (type == DType::Float64) return {DType::Float64};
  return {};
}

void check_types(const Gemm& gemm, const SourceLocation& where) {
  const Buffer& a = gemm.a.buffer;
  const Buffer& b = gemm.b.buffer;
  const Buffer& c = gemm.c.buffer;
  if (a->type != b->type && !(is_float8(a->type) && is_float8(b->type))) {
    throw Error(where, "the operands of T.gemm must have one dtype, but `{}` is {} and `{}` is {}", a->name,
                name_of(a->type), b->name, name_of(b->type))
        .hint("convert one with T.copy first");
  }
  const std::vector<DType> allowed = accumulators_for(a->type);
  if (allowed.empty()) throw Error(where, "T.gemm cannot multiply `{}`, which is {}", a->name, name_of(a->type));
  // A 16-bit result in global memory is summed in float32 and rounded once.
  const bool rounded = c->scope == Scope::Global && c->type == DType::BFloat16 && a->type == DType::BFloat16;
  if (std::ranges::count(allowed, c->type) == 0 && !rounded) {
    throw Error(where, "T.gemm cannot sum products of `{}` ({}) in `{}` ({})", a->name, name_of(a->type), c->name,
                name_of(c->type))
        .hint(text("make the accumulator {}", name_of(allowed[0])));
  }
}

void check_pattern(const Builder& builder, const Gemm& gemm) {
  const Region& pattern = gemm.pattern.value();
  const std::string& name = pattern.buffer->name;
  const DType type = declared_type(pattern.buffer);
  if (gemm.a.buffer->type == DType::Float64) throw Error(builder.where, "T.gemm_sp cannot multiply float64");
  if (!is_integer(type) || bits_of(type) < 8 || bits_of(type) > 32) {
    throw Error(builder.where, "the metadata `{}` must hold integers of 8, 16 or 32 bits, not {}", name, name_of(type));
  }
  const int64_t rows = pattern.extents.end()[gemm.transpose_pattern ? -1 : -2];
  const int64_t columns = pattern.extents.end()[gemm.transpose_pattern ? -2 : -1];
  const int64_t described = columns * bits_of(type) / 4 * gemm.sparse_group();
  if (rows == gemm.m() && described == gemm.k()) return;
  throw Error(builder.where, "the metadata `{}` describes ({}, {}) elements, but `{}` stands for ({}, {})", name, rows,
              described, gemm.a.buffer->name, gemm.m(), gemm.k())
      .hint(text("each four bits of it describe {} elements of a row", gemm.sparse_group()));
}

void check_product(const Builder& builder, const Gemm& gemm) {
  check_types(gemm, builder.where);
  check_shapes(gemm, builder.where);
  if (gemm.pattern) check_pattern(builder, gemm);
  for (const Region* operand : {&gemm.a, &gemm.b}) {
    if (operand->buffer != gemm.c.buffer || !same(operand->starts, gemm.c.starts)) continue;
    throw Error(builder.where, "`{}` is both an operand and the result of T.gemm", gemm.c.buffer->name)
        .hint("copy it first");
  }
}

/// A matrix in any scope.
Region any_matrix_of(Builder& builder, const Operand& operand, std::string_view operation) {
  Region region = region_of(builder, operand, operation);
  const Shape& extents = region.extents;
  if (extents.size() < 2 || volume({extents.begin(), extents.end() - 2}) != 1) {
    throw Error(builder.where, "{} takes matrices in the last two axes, but was given {} of `{}`", operation,
                describe(extents), operand.name());
  }
  return region;
}

void check_result(Builder& builder, const Buffer& result) {
  const DType type = declared_type(result);
  if (bits_of(type) >= 8) return;
  throw UnsupportedError(builder.where, "`{}` is {}, which only stores values", result->name, name_of(type))
      .hint("compute in a wider type, then T.copy");
}

/// A reduction between Local buffers, as loops in each thread.
Stmt reduce_in_thread(const Reduce& reduce, const SourceLocation& where) {
  Shape kept = constant_shape(reduce.from);
  const int64_t length = std::exchange(kept[reduce.axis], 1);
  const auto each_result = [&](Exprs index) {
    index[reduce.axis] = 0;
    const Element result{reduce.to, unravel(row_major(index, kept), constant_shape(reduce.to))};
    const Stmt fold = repeat("k", length, [&](const Expr& step) {
      index[reduce.axis] = step;
      Expr value = convert(load({reduce.from, index}), reduce.to->type);
      if (reduce.absolute) value = apply_function("abs", {value}, where);
      return assign(result, combine(reduce.combiner, load(result), value), where);
    });
    return block({reduce.clear ? assign(result, identity(reduce.combiner, reduce.to->type), where) : Stmt(), fold});
  };
  return serial_nest({kept.begin(), kept.end()}, each_result, where);
}

/// A product into a Local buffer, as loops in each thread. The innermost runs along a row of the result.
void gemm_in_thread(Builder& builder, const Operand& a, const Operand& b, const Operand& c, Gemm product) {
  const SourceLocation& where = builder.where;
  builder.launch("T.gemm");
  product.a = any_matrix_of(builder, a, "T.gemm");
  product.b = any_matrix_of(builder, b, "T.gemm");
  product.c = any_matrix_of(builder, c, "T.gemm");
  check_product(builder, product);
  const Expr clear = builder.snapshot("clear", truth(product.clear));
  const DType type = c.buffer->type;
  const auto factor = [&](const Region& matrix, bool transposed, const Expr& row, const Expr& column) {
    return convert(read(transposed ? matrix.at(column, row) : matrix.at(row, column), where), type);
  };
  const auto start = [&](const Exprs& point) {
    return write(builder, product.c.at(point[0], point[1]), number(0, type));
  };
  const auto add = [&](const Exprs& point) {
    const Element total = product.c.at(point[0], point[2]);
    const Expr left = factor(product.a, product.transpose_a, point[0], point[1]);
    return write(builder, total,
                 read(total, where) + left * factor(product.b, product.transpose_b, point[1], point[2]));
  };
  builder.emit(when(clear, serial_nest({product.m(), product.n()}, start, where)));
  builder.emit(serial_nest({product.m(), product.k(), product.n()}, add, where));
}

/// Scans a region of run-time extents in a tile of the largest size that it can have, padded with the identity.
void scan_padded(Builder& builder, const Operand& source, const Operand& target, int axis, Combiner combiner,
                 bool reverse) {
  const Operand from = pinned(builder, source);
  const Operand to = pinned(builder, target);
  Exprs shape;
  for (const Expr& extent : from.box()) {
    const int64_t length = *from.buffer->shape[shape.size()].constant();
    shape.emplace_back(std::clamp<int64_t>(builder.facts().bounds(extent).most, 1, length));
  }
  const Buffer tile = allocate(builder, to.name() + "_scan", to.buffer->type, Scope::Shared, shape);
  Operand padded{tile, Exprs(shape.size(), 0), shape};
  fill(builder, padded, identity(combiner, to.buffer->type));
  const Operand used{padded.buffer, padded.starts, from.extents};
  copy(builder, from, used);
  for (size_t index = 0; index < shape.size(); ++index)
    padded.extents[index] = from.extents[index] ? shape[index] : Expr();
  scan(builder, padded, padded, axis, combiner, reverse);
  // A copy into a fragment would fill all of its region, even past the end of the source.
  Operand written = to;
  const Exprs lengths = used.shape();
  auto length = lengths.begin();
  for (Expr& extent : written.extents) {
    if (extent && to.shape().size() == lengths.size()) extent = minimum(extent, *length++);
  }
  copy(builder, used, written);
}

}  // namespace

Region matrix_of(Builder& builder, const Operand& operand, std::string_view operation) {
  Region region = any_matrix_of(builder, operand, operation);
  if (region.buffer->scope == Scope::Local) {
    throw Error(builder.where, "{} cannot take the local buffer `{}`", operation, operand.name())
        .hint("use T.alloc_fragment");
  }
  return region;
}

void check_shapes(const Gemm& gemm, const SourceLocation& where) {
  const auto extent = [](const Region& region, bool last) { return region.extents.end()[last ? -1 : -2]; };
  const int64_t depth = extent(gemm.b, gemm.transpose_b);
  const int64_t rows = extent(gemm.a, gemm.transpose_a);
  const int64_t columns = extent(gemm.b, !gemm.transpose_b);
  if (gemm.k() != depth) {
    throw Error(where, "T.gemm sums over {} elements of `{}` but {} of `{}`", gemm.k(), gemm.a.buffer->name, depth,
                gemm.b.buffer->name)
        .hint(gemm.k() == columns ? "flip transpose_B" : "give both tiles the same K");
  }
  if (rows != gemm.m() || columns != gemm.n()) {
    throw Error(where, "the product of `{}` and `{}` is ({}, {}), but `{}` is ({}, {})", gemm.a.buffer->name,
                gemm.b.buffer->name, rows, columns, gemm.c.buffer->name, gemm.m(), gemm.n());
  }
}

Gemm with_matrices(Builder& builder, const Operand& a, const Operand& b, const Operand& c, Gemm options,
                   std::string_view operation) {
  builder.require_team(operation);
  options.a = matrix_of(builder, a, operation);
  options.b = matrix_of(builder, b, operation);
  options.c = matrix_of(builder, c, operation);
  options.clear = agreed(builder, builder.snapshot("clear", truth(options.clear)), "clear_accum", builder.where);
  return options;
}

void gemm(Builder& builder, const Operand& a, const Operand& b, const Operand& c, Gemm options,
          const std::optional<Operand>& pattern) {
  if (c.buffer->scope == Scope::Local && !pattern) return gemm_in_thread(builder, a, b, c, std::move(options));
  options = with_matrices(builder, a, b, c, std::move(options), "T.gemm");
  if (pattern) options.pattern = matrix_of(builder, *pattern, "T.gemm");
  check_product(builder, options);
  builder.emit({options, builder.where});
}

void reduce(Builder& builder, const Operand& from, const Operand& to, Reduce options) {
  const char* operation = "a reduction";
  builder.launch(operation);
  options.from = whole_buffer(builder, from, operation);
  options.to = whole_buffer(builder, to, operation);
  const bool local = options.from->scope == Scope::Local;
  for (const Buffer& buffer : {options.from, options.to}) {
    if (buffer->scope == Scope::Global || (buffer->scope == Scope::Local) != local || bits_of(buffer->type) < 8) {
      throw Error(builder.where, "a reduction takes fragments and shared buffers, or two local ones, but not `{}`",
                  buffer->name)
          .hint("copy it to a fragment first");
    }
    check_combiner(options.combiner, buffer, builder.where);
  }
  check_result(builder, options.to);
  if (root(options.from) == root(options.to)) {
    throw Error(builder.where, "`{}` is both the source and the result of a reduction", to.name());
  }
  Shape kept = constant_shape(options.from);
  options.axis = axis_of(options.axis, kept.size(), from, builder.where);
  kept[options.axis] = 1;
  Shape dropped = kept;
  dropped.erase(dropped.begin() + options.axis);
  const Shape found = constant_shape(options.to);
  if (found != kept && found != dropped) {
    throw Error(builder.where, "reducing dim {} of `{}` {} gives the shape {}, but `{}` has {}", options.axis,
                from.name(), describe(from.shape()), describe(dropped.empty() ? kept : dropped), to.name(),
                describe(found));
  }
  if (local) return builder.emit(reduce_in_thread(options, builder.where));
  builder.require_team(operation);
  builder.emit({options, builder.where});
}

void scan(Builder& builder, const Operand& source, const Operand& target, int axis, Combiner combiner, bool reverse) {
  builder.require_team("a scan");
  for (const Buffer& buffer : {source.buffer, target.buffer}) {
    if (buffer->scope == Scope::Shared || buffer->scope == Scope::Fragment) continue;
    throw Error(builder.where, "a scan takes shared buffers and fragments, but `{}` is neither", buffer->name);
  }
  check_result(builder, target.buffer);
  const auto is_variable = [&](const Expr& extent) { return !builder.facts().simplify(extent).constant(); };
  if (std::ranges::any_of(source.shape(), is_variable) || std::ranges::any_of(target.shape(), is_variable)) {
    return scan_padded(builder, source, target, axis, combiner, reverse);
  }
  const Region from = region_of(builder, source, "a scan");
  const Region to = region_of(builder, target, "a scan");
  if (from.squeezed() != to.squeezed()) {
    throw Error(builder.where, "a scan of {} of `{}` cannot fill {} of `{}`", describe(source.shape()), source.name(),
                describe(target.shape()), target.name());
  }
  const Shape& extents = from.extents;
  axis = axis_of(axis, extents.size(), source, builder.where);
  if (!source.extents[axis]) {
    throw Error(builder.where, "this scan runs along axis {} of `{}`, which has a single index", axis, source.name())
        .hint("dim counts all the axes of the buffer; dim=-1 is the last");
  }
  if (extents[axis] == 1) return copy(builder, source, target);
  axis -= static_cast<int>(std::count(extents.begin(), extents.begin() + axis, 1));
  builder.emit({Scan{from, to, axis, combiner, reverse}, builder.where});
}

Expr test_elements(Builder& builder, const Operand& operand, bool all) {
  constexpr int64_t kLongestChain = 16;
  builder.launch(all ? "T.all_of" : "T.any_of");
  const Exprs box = operand.box();
  const Exprs starts = resolve_starts(builder, operand.buffer, operand.starts, box);
  const auto fold = [&](const Expr& so_far, Exprs index) {
    for (size_t axis = 0; axis < index.size(); ++axis) index[axis] = starts[axis] + index[axis];
    return binary(all ? Op::And : Op::Or, so_far, truth(read({operand.buffer, index}, builder.where)));
  };
  Shape shape;
  for (const Expr& extent : box) shape.push_back(extent.constant().value_or(INT64_MAX));
  if (volume(shape) <= kLongestChain) {
    Expr chain = boolean(all);
    for (int64_t position = 0; position < volume(shape); ++position) chain = fold(chain, unravel(position, shape));
    return chain;
  }
  const Element found = scratch(builder, "found", DType::Bool);
  const auto test = [&](const Exprs& index) { return assign(found, fold(load(found), index), builder.where); };
  const Stmt loop = serial_nest(pinned(builder, operand).box(), test, builder.where);
  builder.emit(block({assign(found, boolean(all), builder.where), loop}));
  return builder.let("found", load(found));
}

}  // namespace tegula::builder
