#include "ir/jumps.h"

#include <algorithm>

#include "ir/visit.h"

namespace tegula {
namespace {

bool continues(const Stmt& stmt) {
  bool found = stmt.is<Jump>() && !stmt.as<Jump>()->breaks;
  if (!stmt.is<For, While>()) visit_fields(stmt, {.stmt = [&](const Stmt& inner) { found |= continues(inner); }});
  return found;
}

Stmt guard_after_continue(const Stmt& stmt, const Element& running) {
  if (!continues(stmt)) return stmt;
  if (stmt.is<Jump>()) return {Store{running, boolean(false)}, stmt.where()};
  const auto* sequence = stmt.as<Block>();
  if (!sequence) {
    return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return guard_after_continue(inner, running); }});
  }
  const auto jumping = std::ranges::find_if(sequence->body, continues);
  Stmts result(sequence->body.begin(), jumping);
  result.push_back(guard_after_continue(*jumping, running));
  if (const Stmt rest = block({jumping + 1, sequence->body.end()})) {
    result.emplace_back(If{load(running), guard_after_continue(rest, running)}, rest.where());
  }
  return block(result);
}

}  // namespace

bool jumps_out(const Stmt& stmt) {
  bool found = stmt.is<Jump>();
  if (!stmt.is<For, While>()) visit_fields(stmt, {.stmt = [&](const Stmt& inner) { found |= jumps_out(inner); }});
  return found;
}

Stmt without_continue(const Stmt& body, const SourceLocation& where) {
  if (!body || !continues(body)) return body;
  const Element running{make_buffer("running", DType::Bool, Scope::Local, {1}, where), {0}};
  return block(
      {{Allocate{running.buffer}, where}, {Store{running, boolean(true)}, where}, guard_after_continue(body, running)});
}

}  // namespace tegula
