// The language's programs, blocks and tile operations.
#include <numeric>
#include <utility>

#include "api/trace.h"
#include "builder/control.h"
#include "builder/copies.h"
#include "builder/scalars.h"
#include "builder/threads.h"
#include "builder/tiles.h"
#include "ir/print.h"

namespace tegula::v1::language {
namespace {

using builder::Builder;

void require_body(bool is_given, Location where) {
  guarded(where, [&] {
    if (!is_given) throw tegula::Error({}, "the body is an empty std::function");
  });
}

void close(Location where) {
  traced(where, [](Builder& builder) { builder.close(); });
}

/// `open(builder, bounds)` starts the loop and gives its value.
template <class Open>
void loop(const Range& range, const LoopBody& body, Location where, const Open& open) {
  require_body(body != nullptr, where);
  body(traced(where, [&](Builder& builder) {
    const tegula::Exprs bounds = internal(Access::bounds(range));
    return external(open(builder, {bounds[0], bounds[1], bounds[2]}), where);
  }));
  close(where);
}

void reduce(Combiner combiner, const Buffer& from, const Buffer& to, ReduceOptions options, Location where) {
  traced(where, [&](Builder& builder) {
    builder::reduce(builder, internal(from), internal(to),
                    {.axis = options.dim, .combiner = combiner, .clear = options.clear});
  });
}

void atomic(Atomic::Kind kind, const Operand& to, const Expr& value, Location where) {
  traced(where, [&](Builder& builder) {
    const builder::Operand place = internal(to);
    if (place.is_point()) {
      builder::atomic(builder, kind, place, internal(value), MemoryOrder::Relaxed, /*wants_previous=*/false);
    } else {
      builder::atomic_tile(builder, kind, place, {}, internal(value), MemoryOrder::Relaxed, {.allow_bulk = false});
    }
  });
}

}  // namespace

Trace*& Trace::current() {
  thread_local Trace* trace = nullptr;
  return trace;
}

Program prim_func(const std::string& name, const Body& body, Location where) {
  require_body(body != nullptr, where);
  Trace trace{Builder(name, internal(where))};
  struct Restore {
    Trace* outer;
    ~Restore() { Trace::current() = outer; }
  } const restore{std::exchange(Trace::current(), &trace)};
  body();
  return traced(where, [&](Builder& builder) {
    std::vector<int> order(trace.parameters);
    std::iota(order.begin(), order.end(), 0);
    return Access::make<Program>(Access::ProgramNode{builder.finish(order)});
  });
}

std::string Program::text() const { return to_string(node_->program); }

void nest::launch(const Exprs& grid, int threads, const NestBody& body, Location where) {
  body(traced(where,
              [&](Builder& builder) { return external(builder.open_launch(internal(grid), {threads}, {}), where); }));
  close(where);
}

void nest::parallel(const Exprs& extents, const NestBody& body, Location where) {
  body(traced(where, [&](Builder& builder) {
    return external(builder::open_parallel(builder, {}, internal(extents), std::nullopt, 0), where);
  }));
  close(where);
}

void serial(const Range& range, const LoopBody& body, Location where) {
  loop(range, body, where,
       [](Builder& builder, const builder::Bounds& bounds) { return builder::open_serial(builder, "i", bounds); });
}

void unroll(const Range& range, const LoopBody& body, Location where) {
  loop(range, body, where, [](Builder& builder, const builder::Bounds& bounds) {
    return builder::open_serial(builder, "i", bounds, /*vectorized=*/false, /*unroll=*/-1);
  });
}

void Pipelined(const Range& range, int num_stages, const LoopBody& body, Location where) {
  loop(range, body, where, [&](Builder& builder, const builder::Bounds& bounds) {
    return builder::open_pipelined(builder, "k", bounds, {.stages = num_stages});
  });
}

void While(const std::function<Expr()>& condition, const Body& body, Location where) {
  require_body(condition != nullptr && body != nullptr, where);
  traced(where, [&](Builder& builder) { builder::open_while(builder, [&] { return internal(condition()); }); });
  body();
  close(where);
}

void loop_break(Location where) {
  traced(where, [](Builder& builder) { builder::jump(builder, /*breaks=*/true); });
}

void If(const Expr& condition, const Body& then, const Body& otherwise, Location where) {
  traced(where, [&](Builder& builder) { builder::open_if(builder, internal(condition)); });
  if (then) then();
  if (otherwise) {
    traced(where, builder::open_else);
    otherwise();
  }
  close(where);
}

void copy(const Operand& from, const Operand& to, Location where) {
  traced(where, [&](Builder& builder) { builder::copy(builder, internal(from), internal(to)); });
}

void transpose(const Operand& from, const Operand& to, Location where) {
  traced(where, [&](Builder& builder) { builder::transpose(builder, internal(from), internal(to)); });
}

void fill(const Operand& to, const Expr& value, Location where) {
  traced(where, [&](Builder& builder) { builder::fill(builder, internal(to), internal(value)); });
}

void gemm(const Operand& a, const Operand& b, const Operand& c, const GemmOptions& options, Location where) {
  traced(where, [&](Builder& builder) {
    builder::gemm(builder, internal(a), internal(b), internal(c),
                  {.transpose_a = options.transpose_A,
                   .transpose_b = options.transpose_B,
                   .clear = internal(options.clear_accum)});
  });
}

void reduce_sum(const Buffer& from, const Buffer& to, ReduceOptions options, Location where) {
  reduce(Combiner::Add, from, to, options, where);
}

void reduce_max(const Buffer& from, const Buffer& to, ReduceOptions options, Location where) {
  reduce(Combiner::Max, from, to, options, where);
}

void reduce_min(const Buffer& from, const Buffer& to, ReduceOptions options, Location where) {
  reduce(Combiner::Min, from, to, options, where);
}

void cumsum(const Buffer& from, const Buffer& to, int dim, Location where) {
  traced(where, [&](Builder& builder) {
    builder::scan(builder, internal(from), internal(to), dim, Combiner::Add, /*reverse=*/false);
  });
}

void atomic_add(const Operand& to, const Expr& value, Location where) { atomic(Atomic::Kind::Add, to, value, where); }
void atomic_max(const Operand& to, const Expr& value, Location where) { atomic(Atomic::Kind::Max, to, value, where); }
void atomic_min(const Operand& to, const Expr& value, Location where) { atomic(Atomic::Kind::Min, to, value, where); }

void atomic_add(const Operand& to, const Buffer& from, Location where) {
  traced(where, [&](Builder& builder) {
    builder::atomic_tile(builder, Atomic::Kind::Add, internal(to), internal(from), {}, MemoryOrder::Relaxed,
                         {.allow_bulk = false});
  });
}

Expr get_thread_binding(Location where) {
  return traced(where, [&](Builder& builder) { return external(builder.thread_index(0), where); });
}

void sync_threads(Location where) {
  traced(where, [](Builder& builder) { builder::synchronize(builder, Barrier::Span::Team, std::nullopt); });
}

void print(const Expr& value, const std::string& message, Location where) {
  traced(where, [&](Builder& builder) { builder::print_value(builder, message, internal(value)); });
}

void device_assert(const Expr& condition, const std::string& message, Location where) {
  traced(where, [&](Builder& builder) {
    builder.emit({Assert{builder::truth(internal(condition)), message}, builder.where});
  });
}

void assume(const Expr& condition, Location where) {
  traced(where, [&](Builder& builder) { builder.emit({Assume{builder::truth(internal(condition))}, builder.where}); });
}

}  // namespace tegula::v1::language
