#include "builder/builder.h"

#include <algorithm>
#include <numeric>

#include "analysis/effects.h"
#include "builder/annotations.h"
#include "builder/reducers.h"
#include "builder/scalars.h"
#include "builder/witness.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

/// Only a tensor keeps its values from one launch to the next.
void refuse_carried_tiles(const std::vector<Launch>& launches) {
  const Launch& last = launches.back();
  if (launches.size() == 1 || !last.body) return;
  const Effects effects = effects_of(last.body);
  for (const Buffer& tile : effects.reads) {
    // One that an earlier launch could name was made before them both.
    if (tile->scope == Scope::Global || effects.writes.contains(tile)) continue;
    const auto writes = [&](const Launch& other) { return other.body && effects_of(other.body).writes.contains(tile); };
    if (std::ranges::none_of(launches, writes)) continue;
    throw Error(last.where, "this launch reads `{}`, but what an earlier launch put there is lost", tile->name)
        .hint("pass values between launches in a T.alloc_global");
  }
}

constexpr int64_t kMostThreads = 1024;
constexpr int64_t kMostStatements = 100'000;
constexpr size_t kDeepestNest = 128;
/// Integer bindings up to this size are substituted, which lets every analysis see through them.
constexpr int64_t kLargestSubstitution = 64;

Exprs sizes_of(const Buffer& tensor) {
  Exprs sizes = tensor->shape;
  sizes.insert(sizes.end(), tensor->strides.begin(), tensor->strides.end());
  return sizes;
}

/// Whether `size` is a number times `symbol` plus another, given the symbols that are `known`.
bool determines(const Expr& size, const Var& symbol, const std::set<int64_t>& known) {
  bool is_linear = uses(size, symbol);
  walk(size, [&](const Expr& part) {
    const auto has_symbol = [&](const Expr& operand) { return uses(operand, symbol); };
    const bool squares = part->op == Op::Multiply && std::ranges::all_of(part->operands, has_symbol);
    is_linear &= part->op == Op::Variable
                     ? has_symbol(part) || known.contains(part->integer)
                     : !squares && (can_overflow(part->op) || part->op == Op::Cast || !has_symbol(part));
  });
  return is_linear;
}

/// A call finds each dynamic size from one extent or stride, once the others in that are known.
void require_solvable_sizes(const Program& program) {
  std::set<int64_t> known;
  Exprs sizes;
  for (const Parameter& parameter : program.parameters) {
    if (!parameter.tensor) known.insert(parameter.scalar->integer);
    for (const Expr& size : parameter.tensor ? sizes_of(parameter.tensor) : Exprs()) sizes.push_back(size);
  }
  std::vector<Var> unknown = program.symbols;
  const auto solve = [&](const Var& symbol) {
    return std::ranges::any_of(sizes, [&](const Expr& size) { return determines(size, symbol, known); }) &&
           known.insert(symbol->integer).second;
  };
  while (std::erase_if(unknown, solve) > 0) {
  }
  if (unknown.empty()) return;
  throw Error(program.where, "the dynamic size `{}` cannot be read from the arguments", unknown.front()->name)
      .hint(text("let some extent or stride of a parameter be `{0}`, or as simple as `2 * {0} + 1`",
                 unknown.front()->name));
}

/// Whether every path through `stmt` ends in a break or continue of a loop around it.
bool always_jumps(const Stmt& stmt, const Facts& facts) {
  if (!stmt) return false;
  if (const auto* sequence = stmt.as<Block>()) {
    return std::ranges::any_of(sequence->body, [&](const Stmt& inner) { return always_jumps(inner, facts); });
  }
  const auto* branch = stmt.as<If>();
  if (!branch) return stmt.is<Jump>();
  const bool then = always_jumps(branch->then, facts);
  if (then == always_jumps(branch->otherwise, facts)) return then;
  return facts.prove(then ? branch->condition : negation(branch->condition)) && facts.cannot_wrap(branch->condition);
}

size_t checked_axis(int64_t axis, const SourceLocation& where) {
  if (axis < 0 || axis > 2) throw Error(where, "dim must be 0, 1 or 2, not {}", axis);
  return axis;
}

}  // namespace

std::string describe(const Exprs& shape) {
  std::vector<std::string> parts;
  for (const Expr& extent : shape) parts.push_back(to_string(extent));
  return text("({}{})", join(parts), parts.size() == 1 ? "," : "");
}

std::string describe(const Shape& shape) { return describe(Exprs(shape.begin(), shape.end())); }

Builder::Builder(std::string name, const SourceLocation& where) : where(where), frames_(1) {
  program_.name = std::move(name);
  program_.where = where;
}

void Builder::add_parameter(const Parameter& parameter) {
  if (frames_.size() > 1) throw Error(where, "parameters and outputs must be declared outside T.Kernel");
  program_.parameters.push_back(parameter);
  if (!parameter.tensor) {
    top().variables.insert(parameter.scalar->integer);
    return;
  }
  top().buffers.insert(parameter.tensor);
  for (const Expr& size : sizes_of(parameter.tensor)) {
    walk(size, [&](const Expr& part) {
      if (part->op != Op::Variable || is_defined(part)) return;
      Var symbol;
      static_cast<Expr&>(symbol) = part;
      program_.symbols.push_back(symbol);
      top().variables.insert(part->integer);
      top().facts = facts().assuming(part >= 0);
    });
  }
}

void Builder::add_workspace(const Buffer& buffer) {
  if (frames_.size() > 1) throw Error(where, "the global scratch `{}` must be made outside T.Kernel", buffer->name);
  for (const Expr& size : sizes_of(buffer)) check(size);
  add_hidden_workspace(buffer);
}

void Builder::add_hidden_workspace(const Buffer& buffer) {
  program_.workspaces.push_back(buffer);
  frames_.front().buffers.insert(buffer);
}

void Builder::add_source(const std::string& source) {
  if (std::ranges::count(program_.sources, source) == 0) program_.sources.push_back(source);
}

Program Builder::finish(const std::vector<int>& order) {
  if (frames_.size() > 1) throw Error(top().where, "this block was left before its end");
  Program program = program_;
  program.parameters.clear();
  for (const int index : order) program.parameters.push_back(program_.parameters.at(index));
  require_solvable_sizes(program);
  BufferMap replacements;
  for (const auto& [buffer, node] : notes.changed) replacements[buffer] = make_buffer(node);
  return replacements.empty() ? program : replace_buffers(std::move(program), replacements);
}

Exprs Builder::open_launch(const Exprs& grid, const Shape& threads, const std::vector<std::string>& names) {
  if (frames_.size() > 1) throw Error(where, "T.Kernel cannot be inside another T.Kernel");
  if (grid.empty()) return open_launch({1}, threads, names);
  if (grid.size() > 3) throw Error(where, "T.Kernel takes at most 3 extents, not {}", grid.size());
  if (threads.empty() || threads.size() > 3 || std::ranges::min(threads) < 1) {
    throw Error(where, "threads must be 1 to 3 positive numbers, not {}", describe(threads));
  }
  if (volume(threads) > kMostThreads) {
    throw UnsupportedError(where, "T.Kernel asks for {} threads in a block, but the limit is {}", volume(threads),
                           kMostThreads);
  }
  Launch launch{.where = where, .threads = static_cast<int>(volume(threads))};
  for (size_t axis = 0; axis < grid.size(); ++axis) {
    const Expr extent = as_index(grid[axis], "an extent of T.Kernel", where);
    check(extent);
    if (extent->reads_memory) {
      throw UnsupportedError(where, "the grid extent `{}` is read from memory", to_string(extent))
          .hint("pass it as a scalar parameter");
    }
    if (const auto value = extent.constant(); value && (*value < 0 || *value > INT32_MAX)) {
      throw Error(where, "an extent of T.Kernel must be from 0 to {}, not {}", INT32_MAX, *value);
    }
    launch.grid.push_back(cast(DType::Int32, extent));
    launch.blocks.emplace_back(names.size() == grid.size() ? names[axis] : text("block_{}", "xyz"[axis]));
  }
  thread_shape_ = threads;
  thread_shape_.resize(3, 1);
  program_.launches.push_back(launch);

  const Stmts prologue = top().body;
  Frame& frame = open(Frame::Kind::Launch, [this](const Frame& finished) {
    program_.launches.back().body = apply_global_layouts(block(finished.body), notes.global_layouts);
    settle_overruns(*this, program_.launches.back());
    refuse_carried_tiles(program_.launches);
    notes.global_layouts.clear();
    notes.generator = nullptr;
    return Stmt();
  });
  frame.body = prologue;
  frame.threads.resize(launch.threads);
  std::iota(frame.threads.begin(), frame.threads.end(), 0);
  frame.facts = frame.facts.within(launch.thread, launch.threads);
  frame.variables.insert(launch.thread->integer);
  for (size_t axis = 0; axis < grid.size(); ++axis) {
    frame.facts = frame.facts.within(launch.blocks[axis], launch.grid[axis]);
    frame.variables.insert(launch.blocks[axis]->integer);
    frame.reachable = frame.reachable && !launch.grid[axis].is(0);
  }
  return {launch.blocks.begin(), launch.blocks.end()};
}

Launch& Builder::launch(std::string_view operation) {
  if (!in_launch()) throw Error(where, "{} must be inside `with T.Kernel(...)`", operation);
  return program_.launches.back();
}

void Builder::require_team(std::string_view operation) {
  launch(operation);
  if (top().axes.empty()) return;
  throw Error(where, "{} is the work of the whole block, so it cannot be inside T.Parallel", operation)
      .hint("move it out of the loop, or make the loop T.serial");
}

int64_t Builder::thread_extent(int64_t axis) {
  launch("a thread index");
  return thread_shape_[checked_axis(axis, where)];
}

Expr Builder::thread_index(int64_t axis) {
  const int64_t extent = thread_extent(axis);
  if (extent == 1) return 0;
  const Launch& current = program_.launches.back();
  const int64_t stride = volume({thread_shape_.begin(), thread_shape_.begin() + axis});
  return stride * extent == current.threads ? current.thread / stride : current.thread / stride % extent;
}

Expr Builder::block_extent(int64_t axis) {
  const Launch& current = launch("a block index");
  return checked_axis(axis, where) < current.grid.size() ? current.grid[axis] : Expr(1);
}

Expr Builder::block_index(int64_t axis) {
  const Launch& current = launch("a block index");
  return checked_axis(axis, where) < current.grid.size() ? Expr(current.blocks[axis]) : Expr(0);
}

Frame& Builder::open(Frame::Kind kind, std::function<Stmt(const Frame&)> wrap) {
  if (frames_.size() > kDeepestNest) throw Error(where, "loops and branches nest more than {} deep", kDeepestNest);
  if (kind == Frame::Kind::Loop || kind == Frame::Kind::Parallel) ++changes_;
  Frame frame{.kind = kind,
              .id = ++opened_,
              .where = where,
              .facts = facts(),
              .reachable = top().reachable,
              .threads = top().threads,
              .axes = top().axes,
              .wrap = std::move(wrap)};
  for (const auto& [buffer, reducer] : notes.reducers) frame.reducers[buffer] = reducer.is_final();
  return frames_.emplace_back(std::move(frame));
}

Frame Builder::take() {
  if (frames_.size() == 1) internal_error("no block is open", where);
  Frame frame = std::move(top());
  frames_.pop_back();
  return frame;
}

void Builder::close() {
  const Frame frame = take();
  const Stmt stmt = frame.wrap(frame);
  join_reducers(*this, frame, stmt);
  append(stmt);
}

void Builder::add(const Stmt& stmt) {
  if (++statements_ > kMostStatements) {
    throw Error(where, "the program has more than {} statements", kMostStatements)
        .hint("a loop over a Python list is unrolled; one over range() is not");
  }
  top().body.push_back(stmt);
  top().reachable = top().reachable && !always_jumps(stmt, facts());
  for (const Stmt& part : statements_of(stmt)) top().facts = facts().after(part);
}

void Builder::append(const Stmt& stmt) {
  if (!stmt) return;
  add(stmt);
  if (stmt.is<Let, Allocate, Assume>()) return;
  top().steps.push_back({stmt});
  ++changes_;
}

void Builder::emit(const Stmt& stmt) {
  if (!stmt) return;
  // What comes before the launches without doing any work is repeated at the start of each.
  if (!stmt.is<Assume, Assert, Allocate>()) launch("this statement");
  std::set<int64_t> defined;
  walk(stmt, [&](const Stmt& inner) {
    if (const auto* allocate = inner.as<Allocate>()) top().buffers.insert(allocate->buffer);
    visit_fields(inner, {.definition = [&](const Var& variable) {
                   if (variable) defined.insert(variable->integer);
                 }});
    const bool as_tiles = inner.is<MatrixFill, MatrixLoad, MatrixStore, MatrixMultiply>();
    visit_fields(inner, {.expr = [&](const Expr& expr) { check(expr, defined); },
                         .buffer = [&](const Buffer& buffer) { check(buffer, as_tiles); }});
  });
  top().variables.merge(defined);
  append(stmt);
}

void Builder::emit_unseen(const Stmt& stmt) {
  const int64_t changes = changes_;
  const size_t steps = top().steps.size();
  emit(stmt);
  changes_ = changes;
  top().steps.resize(steps);
}

bool Builder::is_known_at_call(const Expr& value) const {
  bool known = !value->reads_memory;
  walk(value,
       [&](const Expr& part) { known &= part->op != Op::Variable || frames_[0].variables.contains(part->integer); });
  return known;
}

Stmt Builder::require(Assert check) {
  if (!top().reachable || facts().prove(check.condition)) return {};
  if (!in_launch() || !is_known_at_call(check.condition)) return {check, where};
  const auto only_if = [&](const Expr& reached) {
    if (is_known_at_call(reached)) check.condition = either(negation(reached), check.condition);
  };
  const std::function<void(const Expr&)> only_if_all = [&](const Expr& reached) {
    if (reached->op != Op::And) return only_if(reached);
    for (const Expr& part : reached->operands) only_if_all(part);
  };
  for (const Expr& extent : program_.launches.back().grid) only_if(extent > 0);
  for (const Frame& frame : frames_) {
    if (frame.condition) only_if_all(frame.then ? negation(frame.condition) : frame.condition);
  }
  Stmts& required = program_.launches.back().requirements;
  const auto is_same = [&](const Stmt& other) { return same(other.as<Assert>()->condition, check.condition); };
  if (std::ranges::none_of(required, is_same)) required.emplace_back(std::move(check), where);
  return {};
}

bool Builder::is_defined(const Expr& variable) const {
  return std::ranges::any_of(frames_, [&](const Frame& frame) { return frame.variables.contains(variable->integer); });
}

void Builder::check(const Expr& expr) const { check(expr, {}); }

void Builder::check(const Expr& expr, const std::set<int64_t>& variables) const {
  walk(expr, [&](const Expr& part) {
    if (part->op == Op::Load) check(part->buffer);
    if (part->op != Op::Variable || variables.contains(part->integer) || is_defined(part)) return;
    throw Error(where, "`{}` has no value here", part->name)
        .hint(
            "a value lasts to the end of the loop, branch or T.Kernel that made it, and a T.dynamic size must be in "
            "the shape or strides of a parameter");
  });
}

void Builder::check(const Buffer& buffer, bool as_tiles) const {
  if (!buffer) return;
  if (std::ranges::none_of(frames_, [&](const Frame& frame) { return frame.buffers.contains(root(buffer)); })) {
    throw Error(where, "the buffer `{}` is used outside the block that made it", buffer->name);
  }
  // Libraries give no elements to a buffer that only some of their variants use.
  if (buffer->scope != Scope::Global && volume(constant_shape(buffer)) == 0) {
    throw Error(where, "`{}` has the shape {}, which is empty", buffer->name, describe(buffer->shape));
  }
  if (!as_tiles && notes.tiles.contains(root(buffer))) {
    throw Error(where, "`{}` is an array of matrix tiles, which only matrix operations can touch", buffer->name)
        .hint("store the tile to shared memory, and work on it there");
  }
  check_reducer_read(*this, buffer);
}

Expr Builder::let(const std::string& name, const Expr& value) {
  const Var variable(name, value->type);
  emit({Let{variable, value}, where});
  return variable;
}

Expr Builder::as_of(const Moment& moment, const Expr& value) {
  if (moment.changes == changes_ || moment.frame == 0 || !in_launch()) return value;
  const auto frame = std::ranges::find(frames_, moment.frame, &Frame::id);
  if (frame == frames_.end()) {
    throw Error(where, "`{}` was read inside a loop, branch or T.Kernel that has ended", to_string(value))
        .hint("to carry a value out, use T.alloc_var or a buffer");
  }
  check(value);
  const Var variable("value", value->type);
  frame->variables.insert(variable->integer);
  if (moment.position == frame->body.size()) frame->body.emplace_back();
  Stmt& next = frame->body[moment.position];
  next = block({{Let{variable, value}, where}, next});
  return variable;
}

Expr Builder::snapshot(const std::string& name, const Expr& value) {
  if (value->reads_memory) return let(name, value);
  check(value);
  return value;
}

Expr Builder::bind(const std::string& name, const Expr& value) {
  const bool cheap = is_float(value->type) ? value->size == 1 : value->size <= kLargestSubstitution;
  if (!value->reads_memory && (cheap || !in_launch())) {
    if (in_launch() && statements_ + top().steps.size() < kMostStatements) top().steps.push_back({{}, true});
    return value;
  }
  launch(text("reading memory for `{}`", name));
  Expr variable = let(name, value);
  top().steps.push_back({top().body.back(), true});
  return variable;
}

}  // namespace tegula::builder
