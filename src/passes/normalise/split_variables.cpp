// Gives a variable a new name wherever its block assigns it afresh.
//
//   parallel j: { t = X[j]; ... }; t = 5; S[0] += t   =>   ...; t2 = 5; S[0] += t2
//
// Whether a variable differs between threads is decided for the whole of its life, and a store that all threads agree
// on must run only once. Runs before `normalise_loops`, which sees to that.
#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "passes/passes.h"

namespace tegula {

Launch split_variables(Launch launch, const Context& /*context*/) {
  const Dependence on_thread = Dependence::on_thread(launch);
  const auto split = [&](const Stmt& body) {
    Stmts result;
    BufferSet declared;
    BufferSet used;
    BufferMap latest;
    for (const Stmt& stmt : statements_of(body)) {
      const auto* store = stmt.as<Store>();
      const Buffer variable = store ? store->to.buffer : nullptr;
      if (store && declared.contains(variable) && used.contains(variable) &&
          !effects_of(stmt).reads.contains(variable)) {
        latest[variable] = make_buffer(variable->name, variable->type, Scope::Local, {1}, variable->where);
        result.emplace_back(Allocate{latest[variable]}, stmt.where());
      }
      BufferMap renamed;
      for (const Buffer& buffer : declared.empty() ? BufferSet() : buffers_in(stmt)) {
        if (!stmt.is<Allocate, Store>() || on_thread.within(stmt)) used.insert(buffer);
        if (latest.contains(buffer)) renamed[buffer] = latest[buffer];
      }
      result.push_back(renamed.empty() ? stmt : replace_buffers(stmt, renamed));
      if (const auto* allocate = stmt.as<Allocate>()) {
        const Buffer& buffer = allocate->buffer;
        if (buffer->scope == Scope::Local && same(buffer->shape, Exprs{1}) && on_thread.of(buffer))
          declared.insert(buffer);
      }
    }
    return block(result);
  };
  launch.body = rewrite_each<Block>(launch.body, [&](const Block&, const Stmt& body) { return split(body); });
  return launch;
}

}  // namespace tegula
