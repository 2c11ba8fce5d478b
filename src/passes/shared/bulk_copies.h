// When a copy can be made by the bulk copy engine, and the instructions that make it.
#pragma once

#include "passes/shared/context.h"

namespace tegula {

/// Why the engine cannot read (or write) this region of a global tensor; empty if it can.
std::string bulk_obstacle(const Region& global, bool stores, const Facts& facts, const Context& context);
/// The same for a whole copy between global and shared memory.
std::string bulk_obstacle(const Copy& copy, const Facts& facts, const Context& context);

/// The moves by which one thread starts a copy that has no obstacle.
Stmt bulk_moves(const BulkCopy& copy, const Target& target, const SourceLocation& where);
/// Those for one half of a load, as `which` is 0 or 1. Null if it has no equal halves.
Stmt half_of_moves(const BulkCopy& load, const Expr& which, const Target& target, const SourceLocation& where);

}  // namespace tegula
