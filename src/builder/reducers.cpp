#include "builder/reducers.h"

#include "analysis/folds.h"
#include "analysis/implication.h"
#include "builder/scalars.h"
#include "builder/threads.h"
#include "ir/loops.h"
#include "ir/print.h"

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

/// Whether `condition` follows from the tests of the open branches, or is otherwise known.
bool follows_here(const Builder& builder, const Expr& condition) {
  Exprs tests;
  for (const Frame& frame : builder.frames()) {
    if (frame.condition) tests.push_back(frame.then ? negation(frame.condition) : frame.condition);
  }
  return implies(tests, condition, builder.facts());
}

void set_final(Reducer& reducer, const Expr& condition) {
  reducer.gathering = !condition.is(1);
  reducer.finalised_if = condition;
}

void emit_update(Builder& builder, Reducer& reducer, const Element& element, const Expr& value) {
  if (builder.top().axes.empty()) {
    throw Error(builder.where, "the reducer `{}` can be updated only inside T.Parallel", element.buffer->name);
  }
  builder.emit({Update{{reducer.partial, element.indices}, convert(value, element.buffer->type), reducer.combiner},
                builder.where});
  if (!follows_here(builder, negation(reducer.finalised_if))) reducer.finalised_if = boolean(false);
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
  reducer.finalised_if = boolean(false);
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
  for (const auto& [buffer, before] : first_side.reducers) set_final(builder.notes.reducers.at(buffer), before);
}

void join_reducers(Builder& builder, const Frame& closed, const Stmt& stmt) {
  for (const auto& [buffer, other_way] : closed.reducers) {
    Reducer& reducer = builder.notes.reducers.at(buffer);
    Expr condition = reducer.is_final();
    if (same(condition, other_way)) continue;
    if (const auto* loop = stmt.as<For>()) condition = substitute(condition, {{loop->variable, loop->extent - 1}});
    if (closed.kind == Frame::Kind::Branch) {
      const Expr taken = closed.then ? negation(closed.condition) : closed.condition;
      condition = either(both(taken, condition), both(negation(taken), other_way));
    }
    set_final(reducer, follows_here(builder, condition) ? boolean(true) : condition);
  }
}

void check_reducer_read(const Builder& builder, const Buffer& buffer) {
  const auto found = builder.notes.reducers.find(root(buffer));
  if (found == builder.notes.reducers.end() || follows_here(builder, found->second.is_final())) return;
  const Expr& finalised_if = found->second.finalised_if;
  if (finalised_if.is(0)) {
    throw Error(builder.where, "the reducer `{}` holds only partial results here", buffer->name)
        .hint("update it with T.reducer_update, and read it after T.finalize_reducer");
  }
  throw Error(builder.where, "the reducer `{}` holds only partial results here unless `{}`", buffer->name,
              to_string(finalised_if))
      .hint("read it under that same test, or call T.finalize_reducer outside the branch");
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
