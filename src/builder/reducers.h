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
/// In the `else` just opened, reducers are as they were before the first side.
void resume_reducers(Builder& builder, const Frame& first_side);
/// After a branch, a reducer is as the side that was taken left it. After a loop, it is as the last iteration did.
void join_reducers(Builder& builder, const Frame& closed, const Stmt& stmt);
/// Refuses a use of a reducer that may not have been finalised.
void check_reducer_read(const Builder& builder, const Buffer& buffer);

/// Refuses a bitwise combiner on floats.
void check_combiner(Combiner combiner, const Buffer& buffer, const SourceLocation& where);

}  // namespace tegula::builder
