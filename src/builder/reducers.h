// Fragments that iterations of a parallel loop add into. Each has a hidden partial fragment that takes the updates.
#pragma once

#include "builder/buffers.h"

namespace tegula::builder {

Buffer allocate_reducer(Builder& builder, const std::string& name, DType type, const Exprs& shape, Combiner combiner);
/// `value` is null for the identity.
void start_reducer(Builder& builder, const Operand& reducer, const Expr& value);
void update_reducer(Builder& builder, const Operand& point, const Expr& value);
void finalize_reducer(Builder& builder, const Operand& reducer);
/// If `element` belongs to a reducer that is gathering, emits `element = element op x` as an update.
bool store_to_reducer(Builder& builder, const Element& element, const Expr& value);
/// In the `else` just opened, and after it, a reducer is gathering if it may be so by either way of getting there.
void resume_reducers(Builder& builder, const Frame& first_side);

/// Refuses a bitwise combiner on floats.
void check_combiner(Combiner combiner, const Buffer& buffer, const SourceLocation& where);

}  // namespace tegula::builder
