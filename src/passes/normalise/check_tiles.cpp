// Fails the launch at an access that leaves a shared buffer, a fragment or a local array, on a target that can afford
// the tests. It runs while the accesses are still the user's, and after `mark_hashes`, so that what it proves is true.
#include <algorithm>

#include "analysis/overruns.h"
#include "ir/print.h"
#include "ir/visit.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

Stmt test_of(const Overrun& access) {
  const Buffer& buffer = access.region.buffer;
  const std::string message =
      text("the index `{}` leaves axis {} of `{}`, which has the extent {}", to_string(access.start()), access.axis,
           buffer->name, buffer->shape[access.axis]->integer);
  const Expr holds = either(negation(both(access.evaluated, access.matters)), access.is_inside());
  return {Assert{holds, message}, access.where};
}

Stmt with_tests(const Stmt& stmt, const Facts& facts, OverrunFinder& finder) {
  auto [used, named] = finder.in(stmt, facts);
  Stmts tests;
  for (const Overrun& access : used) {
    const Stmt test = test_of(access);
    const Expr& holds = test.as<Assert>()->condition;
    const auto is_same = [&](const Stmt& other) { return same(other.as<Assert>()->condition, holds); };
    const bool is_proved = facts.assuming(access.evaluated).assuming(access.matters).prove(access.is_inside());
    if (!is_proved && std::ranges::none_of(tests, is_same)) tests.push_back(test);
    if (access.load && !facts.prove(access.matters)) named.push_back(access);
  }
  const Stmt checked = map_children(with_guarded_loads(stmt, named), facts, [&](const Stmt& inner, const Facts& known) {
    return with_tests(inner, known, finder);
  });
  const auto* loop = checked.as<While>();
  if (!loop || tests.empty()) return block({block(tests), checked});
  const Stmt leave = when(negation(loop->condition), {Jump{}, stmt.where()});
  return {While{boolean(true), block({block(tests), leave, loop->body})}, stmt.where()};
}

}  // namespace

Launch check_tiles(Launch launch, const Context& context) {
  OverrunFinder finder;
  if (launch.body && context.target.checks_tiles) launch.body = with_tests(launch.body, context.facts(launch), finder);
  return launch;
}

}  // namespace tegula
