// What the user says about a buffer or a launch after making it.
#pragma once

#include "builder/buffers.h"
#include "builder/layouts.h"

namespace tegula::builder {

/// For a fragment.
void annotate_threads(Builder& builder, const Operand& operand, const ThreadLayout& layout);
/// For a shared buffer, or for a global tensor during the open launch.
void annotate_memory(Builder& builder, const Operand& operand, const MemoryLayout& layout);
void annotate_safe_value(Builder& builder, const Operand& operand, const Expr& value);
void annotate_overlap(Builder& builder, const Operand& operand);
void use_swizzle(Builder& builder, int panel, std::string_view order, bool enable);

/// Turns every access to a tensor that has a layout into one to a flat view.
Stmt apply_global_layouts(const Stmt& body, const Notes::ByBuffer<IndexMap>& layouts);

}  // namespace tegula::builder
