// The program that a thread is building, and the insides of the language's public classes.
#pragma once

#include "api/boundary.h"
#include "builder/buffers.h"

namespace tegula::v1::language {

struct Expr::Node {
  tegula::Expr value;
  builder::Moment moment;  ///< When it was made, if it reads memory.
};

struct Operand::Node {
  builder::Operand operand;
  builder::Moment moment;
};

struct Program::Node {
  tegula::Program program;
};

struct Trace {
  /// That of the innermost `prim_func` on this thread, or null.
  static Trace*& current();

  builder::Builder builder;
  int parameters = 0;
  bool failed = false;
};

/// Calls `work(builder)` with the user's line set.
template <class Work>
auto traced(Location where, const Work& work) {
  return guarded(where, [&] {
    Trace* trace = Trace::current();
    if (trace == nullptr) throw tegula::Error({}, "this must be inside the body of T::prim_func");
    if (trace->failed) throw tegula::Error({}, "this program cannot go on after an error");
    trace->builder.where = internal(where);
    try {
      return work(trace->builder);
    } catch (...) {
      trace->failed = true;
      throw;
    }
  });
}

Expr external(tegula::Expr value, Location where);
Exprs external(const tegula::Exprs& values, Location where);
Buffer external(const tegula::Buffer& buffer, Location where);

// What these were when the user made them, whatever has been stored since.
tegula::Expr internal(const Expr& value);
tegula::Exprs internal(const Exprs& values);
builder::Operand internal(const Operand& operand);
using v1::internal;

}  // namespace tegula::v1::language
