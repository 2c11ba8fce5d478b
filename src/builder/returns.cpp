#include "builder/returns.h"

#include <algorithm>

#include "builder/control.h"
#include "builder/threads.h"

namespace tegula::builder {
namespace {

/// Until its launch ends, a return is a store to the flag `returned`.
bool is_return(const Stmt& stmt, const Buffer& returned) {
  const auto* store = stmt.as<Store>();
  return store && store->to.buffer == returned;
}

bool may_return(const Stmt& stmt, const Buffer& returned) {
  return stmt && any_of(stmt, [&](const Stmt& inner) { return is_return(inner, returned); });
}

/// The statements of `side` up to its return, if every path through it has one there.
std::optional<Stmts> until_return(const Stmt& side, const Buffer& returned) {
  Stmts statements = side ? statements_of(side) : Stmts();
  const auto found = std::ranges::find_if(statements, [&](const Stmt& stmt) { return may_return(stmt, returned); });
  if (found == statements.end() || !is_return(*found, returned)) return std::nullopt;
  statements.erase(found + 1, statements.end());
  return statements;
}

bool needs_more_than_barriers(const Stmt& stmt) {
  if (!stmt || stmt.is<Barrier>()) return false;
  if (!stmt.is<Block, If, For, While>()) return stmt.is<Team>() || needs_team(stmt);
  bool found = false;
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { found = found || needs_more_than_barriers(inner); }});
  return found;
}

/// Whether the thread index may decide which threads return in `stmt`.
bool parts_threads(Builder& builder, const Stmt& stmt) {
  return any_of(stmt, [&](const Stmt& inner) {
    const auto* branch = inner.as<If>();
    const bool parts = inner.is<Team>() || (branch && !if_agreed(builder, branch->condition));
    return parts && may_return(inner, builder.notes.returned);
  });
}

/// Puts what may follow a return under a test of the flag.
Stmt guard_after_returns(Builder& builder, const Stmt& stmt) {
  const Buffer& returned = builder.notes.returned;
  if (!may_return(stmt, returned)) return stmt;
  const Expr flag = load({returned, {0}});
  if (!stmt.is<Block>()) {
    const auto guard = [&](const Stmt& inner) -> Stmt {
      const Stmt guarded = guard_after_returns(builder, inner);
      return stmt.is<For, While>() ? block({guarded, {If{flag, {Jump{}, stmt.where()}}, stmt.where()}}) : guarded;
    };
    return map_fields(stmt, {.stmt = guard});
  }
  const Stmts& body = stmt.as<Block>()->body;
  const auto first = std::ranges::find_if(body, [&](const Stmt& inner) { return may_return(inner, returned); });
  Stmts result(body.begin(), first);
  result.push_back(guard_after_returns(builder, *first));
  const Stmt rest = block({first + 1, body.end()});
  if (!rest || is_return(*first, returned)) return block(result);
  if (needs_more_than_barriers(rest) && parts_threads(builder, *first)) {
    throw Error(first->where(), "only some threads reach T.thread_return here, but a tile operation follows")
        .hint("return a constant range of the threads, in an `if` directly in T.Kernel, or return the whole block");
  }
  result.emplace_back(If{negation(flag), guard_after_returns(builder, rest)}, rest.where());
  return block(result);
}

void settle_returns(Builder& builder) {
  const Buffer returned = builder.notes.returned;
  const Stmt body = block(builder.top().body);
  if (may_return(body, returned)) {
    const SourceLocation& where = builder.top().where;
    builder.top().body = {{Allocate{returned}, where},
                          {Store{{returned, {0}}, boolean(false)}, where},
                          guard_after_returns(builder, body)};
  }
  builder.notes.returned = nullptr;
}

/// Gives whether the open branch has a first side that returns, and has become a remainder.
bool open_remainder(Builder& builder) {
  std::optional<Stmts> leaving =
      until_return(builder.top().then.value_or(block(builder.top().body)), builder.notes.returned);
  if (!leaving) return false;
  const auto& frames = builder.frames();
  // Where nothing else follows in the launch, nothing needs the flag.
  if (std::all_of(frames.begin() + 2, frames.end() - 1, [](const Frame& frame) { return frame.is_remainder; })) {
    leaving->pop_back();
  }
  if (!builder.top().then) open_else(builder);
  Frame& remainder = builder.top();
  remainder.is_remainder = true;
  remainder.then = block(*leaving);
  remainder.wrap = [finish_branch = remainder.wrap](Frame frame) -> Stmt {
    if (!*frame.then) {
      frame.condition = negation(frame.condition);
      frame.then.reset();
    }
    const Stmt first = frame.then.value_or(Stmt()), second = block(frame.body);
    if (needs_more_than_barriers(first) || needs_more_than_barriers(second) || !second) return finish_branch(frame);
    // The threads that have returned are among those that the barriers wait for.
    return {first ? If{frame.condition, first, second} : If{frame.condition, second}, frame.where};
  };
  return true;
}

}  // namespace

void thread_return(Builder& builder) {
  builder.launch("T.thread_return");
  if (!builder.top().axes.empty()) {
    throw Error(builder.where, "T.thread_return cannot be inside T.Parallel, whose iterations belong to no one thread")
        .hint("guard the body with `if`, or use `continue`");
  }
  Buffer& returned = builder.notes.returned;
  if (!returned) returned = make_buffer("returned", DType::Bool, Scope::Local, {1}, builder.where);
  builder.append({Store{{returned, {0}}, boolean(true)}, builder.where});
  builder.top().reachable = false;
}

void close_remainders(Builder& builder) {
  while (builder.top().is_remainder) builder.close();
}

void close_block(Builder& builder) {
  close_remainders(builder);
  if (builder.notes.returned) {
    if (builder.top().kind == Frame::Kind::Branch && open_remainder(builder)) return;
    if (builder.top().kind == Frame::Kind::Launch) settle_returns(builder);
  }
  builder.close();
}

}  // namespace tegula::builder
