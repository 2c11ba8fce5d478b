#include "passes/shared/load_queue.h"

#include "analysis/effects.h"
#include "ir/traits.h"

namespace tegula {
namespace {

/// `started` has the buffers of all copies that may come before `stmt`, and gains those in it.
Stmt name_started(const Stmt& stmt, BufferSet& started) {
  if (const auto* wait = stmt.as<Wait>(); wait && wait->queue == Queue::Loads)
    return stmt.with(&Wait::writes, std::vector(started.begin(), started.end()));
  if (stmt.is<For, While, Parallel>()) started.merge(filled_later(stmt));
  return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return name_started(inner, started); }});
}

}  // namespace

BufferSet filled_later(const Stmt& stmt) {
  BufferSet filled;
  walk(stmt, [&](const Stmt& inner) {
    if (starts_loads(inner)) filled.merge(effects_of(inner).writes);
  });
  std::erase_if(filled, [](const Buffer& buffer) { return buffer->scope != Scope::Shared; });
  return filled;
}

Stmt name_awaited_buffers(const Stmt& body) {
  BufferSet started;
  return any_of(body, starts_loads) ? name_started(body, started) : body;
}

}  // namespace tegula
