#include "passes/layouts/conversion.h"

#include <algorithm>

#include "ir/jumps.h"
#include "ir/loops.h"
#include "ir/visit.h"

namespace tegula {
namespace {

/// Puts the conversion back before each jump out of `stmt`, which would otherwise skip it.
Stmt before_jumps(const Stmt& stmt, const Stmt& conversion) {
  if (!conversion || !jumps_out(stmt)) return stmt;
  if (stmt.is<Jump>()) return block({duplicate(conversion), stmt});
  return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return before_jumps(inner, conversion); }});
}

/// An axis on which each iteration of the Parallel has one index, known at its start.
std::optional<size_t> slicing_axis(const Parallel& loop, const Conversion& conversion) {
  for (size_t axis = 0; axis < conversion.fragment->shape.size(); ++axis) {
    const auto agrees = [&](const Element& element) {
      return element.buffer == conversion.fragment && same(element.indices[axis], conversion.elements[0].indices[axis]);
    };
    if (conversion.fragment->shape[axis].is(1) || !std::ranges::all_of(conversion.elements, agrees)) continue;
    const Expr& index = conversion.elements[0].indices[axis];
    bool known = !index->reads_memory;
    walk(loop.body, [&](const Stmt& stmt) {
      visit_fields(stmt, {.definition = [&](const Var& variable) { known = known && !uses(index, variable); }});
    });
    if (known) return axis;
  }
  return std::nullopt;
}

}  // namespace

Converted through_shared(const Stmt& loop, const Conversion& conversion, int64_t most_bytes,
                         const SourceLocation& where) {
  const Buffer& fragment = conversion.fragment;
  const Shape whole = constant_shape(fragment);
  const bool is_large = loop.is<Parallel>() && storage_bytes(fragment) > most_bytes;
  const std::optional<size_t> sliced = is_large ? slicing_axis(*loop.as<Parallel>(), conversion) : std::nullopt;
  const size_t axis = sliced.value_or(0);
  Shape shape = whole;
  if (sliced) shape[axis] = std::max<int64_t>(whole[axis] * most_bytes / storage_bytes(fragment), 1);
  const int64_t pieces = ceil_divide(whole[axis], shape[axis]);

  const auto is_punned = [&](const Element& element) { return element.buffer->type != fragment->type; };
  const Buffer copy = changed(
      make_buffer(fragment->name + "_moved", fragment->type, Scope::Shared, shape, where), [&](BufferNode& node) {
        if (std::ranges::any_of(conversion.elements, is_punned)) return;
        node.placement = Placement::widest(volume(shape) / shape.back(), shape.back() * bytes_of(node.type));
      });
  const auto in_copy = [&](Exprs at) {
    if (sliced) at[axis] = at[axis] % shape[axis];
    return Element{copy, std::move(at)};
  };
  const auto one_piece = [&](const Expr& piece) {
    // An index that a condition in the loop keeps from being used may be out of range.
    const auto is_in_piece = [&](const Expr& index) {
      return sliced ? equal(minimum(maximum(index, 0), whole[axis] - 1) / shape[axis], piece) : boolean(true);
    };
    const auto transfer = [&](bool back) {
      const auto body = [&](const Exprs& at) {
        const Element own{fragment, at};
        return when(is_in_piece(at[axis]),
                    back ? assign(own, load(in_copy(at)), where) : assign(in_copy(at), load(own), where));
      };
      return parallel(whole, body, where).with(&Parallel::layout, conversion.layout);
    };
    Stmt work;
    if (sliced) {
      const Stmt body = rewrite_elements(loop.as<Parallel>()->body, [&](const Element& element) {
        return element.buffer == fragment ? in_copy(element.indices) : element;
      });
      work = loop.with(&Parallel::body, when(is_in_piece(conversion.elements[0].indices[axis]), body));
    } else {
      work = replace_buffers(loop, {{fragment, copy}});
    }
    const Stmt back = conversion.stores ? transfer(true) : Stmt();
    return block({conversion.loads ? transfer(false) : Stmt(), before_jumps(work, back), back});
  };
  return {repeat("piece", pieces, one_piece, For::kUnrollFully), pieces};
}

}  // namespace tegula
