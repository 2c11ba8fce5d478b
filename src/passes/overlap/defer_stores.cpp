// Lets a block's results leave under the next block's first products. The values wait in registers, in the tensor's own
// type, and one box goes out after each step of the pipelined loop. Otherwise the matrix unit idles while all
// processors store at once.
#include <algorithm>

#include "analysis/liveness.h"
#include "analysis/ownership.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/cost/resources.h"
#include "passes/overlap/overlap.h"
#include "passes/shared/rings.h"

namespace tegula {
namespace {

bool only_multiplies(const Stmt& stmt) {
  const auto* loop = stmt.as<For>();
  const auto is_product_step = [](const Stmt& inner) {
    return inner.is<RingStep, Let, Assume>() || is_asynchronous_gemm(inner);
  };
  return loop && loop->stages > 1 && contains<Gemm>(stmt) &&
         std::ranges::all_of(statements_of(loop->body), is_product_step);
}

/// A staged store, cut in two where the values are known.
struct Deferred {
  Stmt set_up;  ///< Before the loop over blocks.
  Stmt hold;    ///< Computes the values, and notes where they go.
  Expr is_held;
  StagedStore send;
};

Deferred cut_at_values(const Stmt& boxes, const Stmt& block_body) {
  const SourceLocation& where = boxes.where();
  StagedStore send = *boxes.as<StagedStore>();
  const Parallel loop = *send.compute.as<Parallel>();
  Stmts body = statements_of(loop.body);
  Stmt& store = *std::ranges::find_if(
      body, [&](const Stmt& inner) { return inner.is<Store>() && inner.as<Store>()->to.buffer == send.staging; });
  const Element staged = store.as<Store>()->to;

  // The held fragment has the loop's layout, with the boxes as a new first axis and further slots.
  const Layout& layout = loop.layout.value();
  Shape shape = layout.shape();
  shape.insert(shape.begin(), send.boxes);
  Digits slot = on_next_axes(layout.slot_digits());
  slot.push_back({shape[0], 0, 1});
  const Buffer held =
      changed(make_buffer(staged.buffer->name + "_held", staged.buffer->type, Scope::Fragment, shape, where),
              [&](BufferNode& node) {
                node.layout = Layout(shape, on_next_axes(layout.thread_digits()), slot, layout.first_thread());
              });
  Element own{held, {send.box}};
  own.indices.insert(own.indices.end(), loop.axes.begin(), loop.axes.end());
  store = store.with(&Store::to, own);
  const Stmt computed = send.compute.with(&Parallel::body, block(body));
  Stmts hold{duplicate({For{send.box, send.boxes, computed, For::Kind::Independent, For::kUnrollFully}, where})};
  send.compute = send.compute.with(&Parallel::body, assign(staged, load(own), where));

  Stmts set_up;
  const auto variable = [&](const std::string& name, const Expr& start, const Expr& value) {
    const Element cell{make_buffer(name, value->type, Scope::Local, {1}, where), {0}};
    set_up.insert(set_up.end(), {{Allocate{cell.buffer}, where}, assign(cell, start, where)});
    hold.push_back(assign(cell, value, where));
    return load(cell);
  };
  Substitution saved;
  for (const Stmt& earlier : statements_of(block_body)) {
    const auto* let = earlier.as<Let>();
    if (let && uses({send, where}, let->variable))
      saved.emplace_back(let->variable, variable("held_" + let->variable->name, 0, let->variable));
  }
  send = *substitute({send, where}, saved).as<StagedStore>();
  const Expr is_held = variable("is_held", boolean(false), boolean(true));
  return {block(set_up), block(hold), is_held, send};
}

Stmt defer(const Stmt& stmt, int64_t most_registers, Report& report) {
  const For& blocks = *stmt.as<For>();
  Stmts body = statements_of(blocks.body);
  const auto products = std::ranges::find_if(body, only_multiplies);
  if (products == body.end() || !body.back().is<StagedStore>() ||
      std::ranges::count_if(body, &Stmt::is<StagedStore>) > 1)
    return stmt;
  const Deferred deferred = cut_at_values(body.back(), blocks.body);
  const auto send_those = [&](const std::function<Expr(const Expr&)>& is_due) {
    StagedStore send = deferred.send;
    send.due = is_due(send.box);
    return duplicate({send, body.back().where()});
  };
  const For& loop = *products->as<For>();
  const Stmt one = send_those([&](const Expr& box) { return equal(box, loop.variable); });
  const Stmt all = send_those([](const Expr&) { return boolean(true); });
  const Stmt busy = products->with(
      &For::body, block({loop.body, when(both(deferred.is_held, loop.variable < deferred.send.boxes), one)}));
  bool uses_block = false;
  walk_exprs(all, [&](const Expr& node) {
    uses_block = uses_block || (node->op == Op::Variable && uses_definitions_of(node, stmt));
  });
  if (uses_block || array_registers(busy) + RegisterBudget::kConsumerScalars > most_registers) return stmt;

  const Expr is_short = both(deferred.is_held, loop.extent < deferred.send.boxes);
  // A block that helps another leaves before it has anything to hold.
  const Stmt sent =
      jumps_out(blocks.body) ? assign(element_of(deferred.is_held), boolean(false), stmt.where()) : Stmt();
  *products = block({busy, when(is_short, send_those([&](const Expr& box) { return box >= loop.extent; })), sent});
  report.schedule.push_back({body.back().where(), "stores", "deferred", "they run under the next block's products"});
  body.back() = deferred.hold;
  return block({deferred.set_up, stmt.with(&For::body, block(body)), when(deferred.is_held, all)});
}

}  // namespace

Launch defer_stores(Launch launch, const Context& context) {
  const auto budget = RegisterBudget::of(launch, context.target);
  // Where two blocks can share a processor, one's products already cover the other's stores.
  if (!budget || blocks_in_shared_memory(total_shared_bytes(launch.body), context.target) > 1) return launch;
  launch.body = rewrite_each<For>(launch.body, [&](const For& loop, const Stmt& stmt) {
    return loop.kind == For::Kind::Blocks
               ? defer(stmt, budget->after_trade(1, RegisterBudget::kComfortable), context.report)
               : stmt;
  });
  return launch;
}

}  // namespace tegula
