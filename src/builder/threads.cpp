#include "builder/threads.h"

#include <algorithm>
#include <numeric>

#include "analysis/evaluate.h"
#include "builder/block_barriers.h"
#include "builder/copies.h"
#include "builder/scalars.h"
#include "builder/votes.h"
#include "ir/loops.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

/// The most arrivals that a phase barrier can count.
constexpr int kMostArrivals = (1 << 20) - 1;

std::string with_label(const std::string& message, const std::string& label) {
  return message.empty() || label.empty() ? message + label : text("{} {}", message, label);
}

/// Whether the thread index alone decides it, as it does a warp's role. A branch on it can then pick a team.
bool is_same_in_each_warp(const Expr& value, const Launch& launch) {
  std::vector<int64_t> threads(launch.threads);
  std::iota(threads.begin(), threads.end(), 0);
  const auto values = is_float(value->type) || !uses(value, launch.thread)
                          ? std::nullopt
                          : evaluate(value, {{launch.thread, threads}}, threads.size());
  return values && std::ranges::all_of(threads, [&](int64_t thread) {
           return (*values)[thread] == (*values)[thread / kLanes * kLanes];
         });
}

}  // namespace

bool uses_outside_loads(const Expr& expr, const Expr& variable) {
  if (expr->op == Op::Variable) return same(expr, variable);
  return expr->op != Op::Load &&
         std::ranges::any_of(expr->operands, [&](const Expr& part) { return uses_outside_loads(part, variable); });
}

bool depends_on_thread(Builder& builder, const Expr& value) {
  return uses_outside_loads(value, builder.launch("a thread index").thread);
}

Expr if_agreed(Builder& builder, const Expr& value) {
  if (!depends_on_thread(builder, value)) return value;
  const Var& thread = builder.launch("a thread index").thread;
  const std::vector<int>& threads = builder.top().threads;
  if (threads.size() <= 1) return substitute(value, {{thread, threads.empty() ? 0 : threads[0]}});
  const std::vector<Column> points{{thread, {threads.begin(), threads.end()}}};
  Expr result = rewrite(builder.facts().simplify(value), [&](const Expr& part) {
    if (is_float(part->type) || !uses(part, thread)) return part;
    const auto values = evaluate(part, points, threads.size());
    const bool one_value = values && std::ranges::min(*values) == std::ranges::max(*values);
    return one_value ? integer(values->front(), part->type) : part;
  });
  return depends_on_thread(builder, result) ? Expr() : result;
}

Expr agreed(Builder& builder, const Expr& value, std::string_view role, const SourceLocation& where) {
  if (Expr result = if_agreed(builder, value)) return result;
  throw Error(where, "all threads must agree on {}, but `{}` depends on the thread index", role, to_string(value))
      .hint("a tile operation is the work of the whole block, or of a constant range of its threads");
}

Expr shuffle(Builder& builder, Shuffle::Kind kind, const Expr& value, const Expr& lane, int width, const Expr& mask) {
  builder.launch("a warp operation");
  if (!is_power_of_two(width) || width > kLanes) {
    throw Error(builder.where, "a shuffle's width must be a power of two up to {}, not {}", kLanes, width);
  }
  if (is_same_in_each_warp(value, builder.launch("a warp operation"))) return value;
  const Var result("shuffled", value->type);
  const Expr source = cast(DType::Int32, as_index(lane, "a shuffle's lane", builder.where));
  builder.emit({Shuffle{kind, result, value, source, width, is_partial(mask, builder.where)}, builder.where});
  return result;
}

Expr warp_reduce(Builder& builder, Combiner combiner, const Expr& value) {
  if (combiner >= Combiner::BitAnd && is_float(value->type)) {
    throw Error(builder.where, "a bitwise reduction takes integers, but `{}` is a {}", to_string(value),
                name_of(value->type));
  }
  builder.launch("a warp operation");
  Expr total = builder.let("total", value);
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    total =
        builder.let("total", combine(combiner, total, shuffle(builder, Shuffle::Kind::Xor, total, distance, kLanes)));
  }
  return total;
}

void synchronize(Builder& builder, Barrier::Span span, std::optional<int> threads) {
  builder.require_team("a barrier");
  const size_t present = builder.top().threads.size();
  if (threads && *threads != present && builder.top().reachable) {
    throw UnsupportedError(builder.where, "T.sync_threads waits for {} threads, but {} run here", *threads, present)
        .hint("give a barrier_id, for different groups of threads to meet at");
  }
  builder.emit({Barrier{.span = span, .key = threads ? kCountedKey : 0}, builder.where});
}

Buffer allocate_barriers(Builder& builder, const std::string& name, const std::vector<int>& arrivals) {
  for (const int count : arrivals) {
    if (count >= 1 && count <= kMostArrivals) continue;
    throw Error(builder.where, "the barrier `{}` must count from 1 to {} arrivals, not {}", name, kMostArrivals, count);
  }
  const Buffer plain = allocate(builder, name, DType::UInt64, Scope::Shared, {static_cast<int64_t>(arrivals.size())});
  Buffer barriers = changed(plain, [&](BufferNode& node) { node.arrivals = arrivals; });
  builder.top().buffers.insert(barriers);
  return barriers;
}

Element barrier_at(Builder& builder, const Operand& operand, std::string_view operation) {
  if (operand.buffer->arrivals.empty()) {
    throw Error(builder.where, "{} takes a T.alloc_barrier, but `{}` is not one", operation, operand.name());
  }
  return element_at(builder, operand, operation);
}

void arrive(Builder& builder, const Operand& barrier) {
  builder.require_team("T.barrier_arrive");
  builder.emit({Arrive{barrier_at(builder, barrier, "T.barrier_arrive")}, builder.where});
}

void await_phase(Builder& builder, const Operand& barrier, const Expr& parity) {
  builder.require_team("T.barrier_wait");
  const Expr number = parity->type == DType::Bool ? parity : as_index(parity, "a parity", builder.where);
  const Expr bit = binary(Op::BitAnd, cast(DType::Int32, number), 1);
  builder.emit({AwaitPhase{barrier_at(builder, barrier, "T.barrier_wait"), bit}, builder.where});
}

void wait_for_queue(Builder& builder, Queue queue, int pending) {
  builder.require_team("a wait");
  if (pending < 0) throw Error(builder.where, "a wait cannot leave {} operations pending", pending);
  builder.emit({Wait{queue, pending}, builder.where});
}

void dot_four(Builder& builder, const Operand& a, const Operand& b, const Operand& c) {
  constexpr int kCount = 4;
  for (const Operand* operand : {&a, &b}) {
    const DType type = operand->buffer->type;
    if (type == DType::Int8 || type == DType::UInt8) continue;
    throw Error(builder.where, "T.dp4a multiplies int8 values, but `{}` is {}", operand->name(), name_of(type));
  }
  const Element total = element_at(builder, c, "T.dp4a");
  Expr sum = 0;
  for (int distance = 0; distance < kCount; ++distance) {
    sum = sum + cast(DType::Int32, load(element_in_run(builder, a, distance, kCount))) *
                    cast(DType::Int32, load(element_in_run(builder, b, distance, kCount)));
  }
  builder.emit(write(builder, total, apply_binary(Op::Add, read(total, builder.where), sum, builder.where)));
}

void print_value(Builder& builder, const std::string& message, const Expr& value) {
  builder.launch("T.print");
  const Print line = value ? Print{{message.empty() ? "" : message + " ", ""}, {value}} : Print{{message}, {}};
  builder.emit({line, builder.where});
}

void print_elements(Builder& builder, const std::string& message, const Operand& operand) {
  builder.launch("T.print");
  const Operand fixed = pinned(builder, operand);
  const Exprs box = fixed.box();
  const Exprs starts = resolve_starts(builder, operand.buffer, fixed.starts, box);
  const auto print = [&](Exprs index) {
    Print line{{with_label(message, operand.name() + "[")}};
    for (size_t axis = 0; axis < index.size(); ++axis) {
      index[axis] = starts[axis] + index[axis];
      line.pieces.emplace_back(axis + 1 < index.size() ? ", " : "] = ");
    }
    line.values = index;
    line.values.push_back(read({operand.buffer, index}, builder.where));
    line.pieces.emplace_back();
    return Stmt(line, builder.where);
  };
  if (operand.buffer->scope == Scope::Local || !builder.top().axes.empty()) {
    return builder.emit(serial_nest(box, print, builder.where));
  }
  Parallel loop;
  for (const Expr& extent : box) {
    loop.axes.emplace_back(text("i{}", loop.axes.size()));
    loop.extents.push_back(cast(DType::Int32, extent));
  }
  loop.body = print({loop.axes.begin(), loop.axes.end()});
  builder.emit({loop, builder.where});
}

}  // namespace tegula::builder
