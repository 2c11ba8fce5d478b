#include "builder/reducers.h"

#include "builder/scalars.h"
#include "builder/threads.h"
#include "ir/loops.h"

namespace tegula::builder {
namespace {

Reducer& reducer_of(Builder& builder, const Buffer& buffer, std::string_view operation) {
  const auto found = builder.notes.reducers.find(buffer);
  if (found == builder.notes.reducers.end()) {
    throw Error(builder.where, "{} takes a T.alloc_reducer, but `{}` is not one", operation, buffer->name);
  }
  return found->second;
}

Reducer& gathering_reducer(Builder& builder, const Buffer& buffer, std::string_view operation) {
  Reducer& reducer = reducer_of(builder, buffer, operation);
  if (!reducer.gathering) throw Error(builder.where, "{} comes before T.reducer_init of `{}`", operation, buffer->name);
  return reducer;
}

void emit_update(Builder& builder, const Reducer& reducer, const Element& element, const Expr& value) {
  if (builder.top().axes.empty()) {
    throw Error(builder.where, "the reducer `{}` can be updated only inside T.Parallel", element.buffer->name);
  }
  builder.emit({Update{{reducer.partial, element.indices}, convert(value, element.buffer->type), reducer.combiner},
                builder.where});
}

/// The x for which `value` is `old` combined with x; null if it has another form.
Expr contribution(const Expr& value, const Expr& old, Combiner combiner) {
  const Op op = combine(combiner, old, old)->op;
  const auto is_old = [&](const Expr& side) { return same(side->op == Op::Cast ? side->operands[0] : side, old); };
  const bool subtracts = op == Op::Add && value->op == Op::Subtract;
  if (value->op != op && !subtracts) return {};
  for (int side = 0; side < (subtracts ? 1 : 2); ++side) {
    const Expr& inner = value->operands[side];
    Expr other = subtracts ? unary(Op::Negate, value->operands[1]) : value->operands[1 - side];
    if (is_old(inner)) return other;
    if (const Expr rest = contribution(inner, old, combiner)) return combine(combiner, rest, other);
  }
  return {};
}

/// A wider value that would lose against every integer of `type` must still lose once it has that type.
Expr kept_in_range(const Expr& value, DType type, Combiner combiner) {
  const bool chooses = combiner == Combiner::Max || combiner == Combiner::Min;
  if (!chooses || !is_integer(type) || value->type == type) return value;
  if (is_unsigned(value->type) && is_signed(type)) return value;
  return combine(combiner, value, cast(value->type, identity(combiner, type)));
}

}  // namespace

void check_combiner(Combiner combiner, const Buffer& buffer, const SourceLocation& where) {
  if (combiner < Combiner::BitAnd || !is_float(buffer->type)) return;
  throw Error(where, "a bitwise reduction takes integers or bools, but `{}` is {}", buffer->name,
              name_of(buffer->type));
}

Buffer allocate_reducer(Builder& builder, const std::string& name, DType type, const Exprs& shape, Combiner combiner) {
  Buffer visible = allocate(builder, name, type, Scope::Fragment, shape);
  check_combiner(combiner, visible, builder.where);
  const Buffer partial = changed(visible, [](BufferNode& node) { node.partial = true; });
  builder.top().buffers.insert(partial);
  builder.notes.reducers[visible] = {partial, combiner};
  return visible;
}

void start_reducer(Builder& builder, const Operand& operand, const Expr& value) {
  builder.require_team("T.reducer_init");
  const Buffer visible = whole_buffer(builder, operand, "T.reducer_init");
  Reducer& reducer = reducer_of(builder, visible, "T.reducer_init");
  const Expr neutral = identity(reducer.combiner, visible->type);
  const Expr start = value ? builder.snapshot("start", convert(value, visible->type)) : neutral;
  reducer.gathering = false;
  builder.emit(block({{Fill{Region::whole(visible), start}, builder.where},
                      {Fill{Region::whole(reducer.partial), neutral}, builder.where}}));
  reducer.gathering = true;
  reducer.parted_by = reducer.until_loop = 0;
}

void update_reducer(Builder& builder, const Operand& point, const Expr& value) {
  const Element element = element_at(builder, point, "T.reducer_update");
  emit_update(builder, gathering_reducer(builder, element.buffer, "T.reducer_update"), element, value);
}

void finalize_reducer(Builder& builder, const Operand& operand) {
  builder.require_team("T.finalize_reducer");
  const Buffer visible = whole_buffer(builder, operand, "T.finalize_reducer");
  Reducer& reducer = gathering_reducer(builder, visible, "T.finalize_reducer");
  reducer.gathering = false;
  const auto fold = [&](const Exprs& index) {
    const Expr total = combine(reducer.combiner, load({visible, index}), load({reducer.partial, index}));
    return assign({visible, index}, total, builder.where);
  };
  // The last Fill lets a loop finalise again without counting an update twice.
  builder.emit(
      block({{Combine{reducer.partial, reducer.combiner}, builder.where},
             parallel(constant_shape(visible), fold, builder.where),
             {Fill{Region::whole(reducer.partial), identity(reducer.combiner, visible->type)}, builder.where}}));
}

void resume_reducers(Builder& builder, const Frame& first_side) {
  int64_t loop = 0;
  for (const Frame& frame : builder.frames()) loop = frame.kind == Frame::Kind::Loop ? frame.id : loop;
  BufferSet unfinished;
  for (auto& [buffer, reducer] : builder.notes.reducers) {
    if (reducer.gathering) unfinished.insert(buffer);
    reducer.gathering |= first_side.gathering.contains(buffer);
  }
  builder.top().wrap = [=, &builder, before = first_side.gathering, wrap = first_side.wrap](const Frame& finished) {
    for (auto& [buffer, reducer] : builder.notes.reducers) {
      if (reducer.gathering == unfinished.contains(buffer)) continue;
      reducer.until_loop = before.contains(buffer) || !reducer.gathering ? loop : 0;
      reducer.parted_by = finished.id;
      reducer.gathering = true;
    }
    return wrap(finished);
  };
}

bool store_to_reducer(Builder& builder, const Element& element, const Expr& value) {
  const auto found = builder.notes.reducers.find(element.buffer);
  if (found == builder.notes.reducers.end() || !found->second.gathering) return false;
  if (same(value, load(element))) return true;
  const Expr added = contribution(value, load(element), found->second.combiner);
  if (!added) {
    throw Error(builder.where, "this store does not combine the reducer `{}` with a value by its op",
                element.buffer->name)
        .hint("use T.reducer_update");
  }
  emit_update(builder, found->second, element, kept_in_range(added, element.buffer->type, found->second.combiner));
  return true;
}

}  // namespace tegula::builder
