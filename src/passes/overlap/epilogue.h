// The arithmetic between a block's last product and its staged store, as work on one element at a time.
#pragma once

#include "passes/shared/context.h"

namespace tegula {

struct Epilogue {
  size_t first = 0;  ///< The place of its first statement in the block's body.
  Element sum;       ///< The accumulator's element, in terms of the box and the axes of the store's loop.
  Stmt steps;        ///< They leave in that element the value to convert and store, and touch no other of the block's.
};

/// The one that ends `body`, whose last statement is a StagedStore. Empty unless it could run during another block.
std::optional<Epilogue> find_epilogue(const Stmts& body, const Launch& launch, const Context& context);

/// The statement of a staged store's loop that writes to the staging.
const Store& staging_store(const StagedStore& store);

}  // namespace tegula
