// Lets a block's results leave under the next block's first products. The values wait in registers, in the tensor's own
// type, and one box goes out after each step of the pipelined loop. Otherwise the matrix unit idles while all
// processors store at once.
//
// Where the epilogue is costly, as an activation is, the sums wait instead, and its arithmetic also runs under those
// products, a piece in each step. Sums take more registers, so some boxes may have to be finished at once.
#include <algorithm>

#include "analysis/liveness.h"
#include "analysis/ownership.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/cost/effort.h"
#include "passes/cost/resources.h"
#include "passes/overlap/epilogue.h"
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

Stmt unrolled(const Var& variable, int64_t extent, const Stmt& body) {
  return {For{variable, extent, body, For::Kind::Independent, For::kUnrollFully}, body.where()};
}

StagedStore with_body(StagedStore store, const Stmt& body) {
  store.compute = store.compute.with(&Parallel::body, body);
  return store;
}

/// A staged store, cut in two: what a block does at its end, and the tasks that it leaves for the steps of the next.
class Deferred {
 public:
  /// The values wait.
  Deferred(const StagedStore& store, const SourceLocation& where) : where_(where), send_(store) {
    const Store& staged = staging_store(store);
    const Element own = make_held(store.staging->type);
    keep(rewrite_each<Store>(store.compute.as<Parallel>()->body, [&](const Store& one, const Stmt& stmt) {
      return one.to.buffer == store.staging ? stmt.with(&Store::to, own) : stmt;
    }));
    send_ = with_body(send_, assign(staged.to, load(own), where));
  }

  /// The sums of the first `waiting` boxes wait, and the arithmetic of each is cut into `pieces`.
  Deferred(const StagedStore& store, const Epilogue& epilogue, int64_t waiting, int64_t pieces,
           const SourceLocation& where)
      : where_(where), send_(store), pieces_(waiting * pieces) {
    const Element& staged = staging_store(store).to;
    send_.boxes = waiting;
    const Element own = make_held(epilogue.sum.buffer->type);
    keep(assign(own, load(epilogue.sum), where));
    if (waiting < store.boxes) {
      StagedStore rest = with_body(store, block({epilogue.steps, assign(staged, load(epilogue.sum), where)}));
      rest.boxes -= waiting;
      hold_.push_back(duplicate(substitute({rest, where}, {{store.box, store.box + waiting}})));
    }
    const Parallel& loop = *store.compute.as<Parallel>();
    const Stmt steps = rewrite_elements(
        epilogue.steps, [&](const Element& element) { return element.buffer == epilogue.sum.buffer ? own : element; });
    const Expr is_in_piece = equal(loop.axes.back() / (loop.extents.back() / pieces), piece_ % pieces);
    work_ = substitute(store.compute.with(&Parallel::body, when(is_in_piece, steps)), {{store.box, piece_ / pieces}});
    send_ = with_body(send_, assign(staged, load(own), where));
  }

  /// Saves what the tasks need of the bindings in the block's body.
  void remember(const Stmts& body) {
    Substitution saved;
    for (const Stmt& earlier : body) {
      const auto* let = earlier.as<Let>();
      if (let && uses(block({work_, {send_, where_}}), let->variable))
        saved.emplace_back(let->variable, variable("held_" + let->variable->name, 0, let->variable));
    }
    send_ = *substitute({send_, where_}, saved).as<StagedStore>();
    if (work_) work_ = substitute(work_, saved);
    is_held_ = variable("is_held", boolean(false), boolean(true));
  }

  int64_t task_count() const { return pieces_ + send_.boxes; }
  /// Those whose number passes the test.
  Stmt tasks(const std::function<Expr(const Expr&)>& is_due) const {
    StagedStore send = send_;
    send.due = is_due(send.box + pieces_);
    return duplicate(block({work_ ? unrolled(piece_, pieces_, when(is_due(piece_), work_)) : Stmt(), {send, where_}}));
  }
  const Expr& is_held() const { return is_held_; }
  /// Before the loop over blocks.
  Stmt set_up() const { return block(set_up_); }
  /// At the end of a block.
  Stmt hold() const { return block(hold_); }

 private:
  /// An element of a fragment that has the loop's layout, with the boxes as a new first axis and further slots.
  Element make_held(DType type) const {
    const Parallel& loop = *send_.compute.as<Parallel>();
    const Layout& layout = loop.layout.value();
    Shape shape = layout.shape();
    shape.insert(shape.begin(), send_.boxes);
    Digits slot = on_next_axes(layout.slot_digits());
    slot.push_back({shape[0], 0, 1});
    const Buffer held = changed(
        make_buffer(send_.staging->name + "_held", type, Scope::Fragment, shape, where_), [&](BufferNode& node) {
          node.layout = Layout(shape, on_next_axes(layout.thread_digits()), slot, layout.first_thread());
        });
    Element own{held, {send_.box}};
    own.indices.insert(own.indices.end(), loop.axes.begin(), loop.axes.end());
    return own;
  }

  void keep(const Stmt& body) {
    hold_.push_back(duplicate(unrolled(send_.box, send_.boxes, send_.compute.with(&Parallel::body, body))));
  }

  Expr variable(const std::string& name, const Expr& start, const Expr& value) {
    const Element cell{make_buffer(name, value->type, Scope::Local, {1}, where_), {0}};
    set_up_.insert(set_up_.end(), {{Allocate{cell.buffer}, where_}, assign(cell, start, where_)});
    hold_.push_back(assign(cell, value, where_));
    return load(cell);
  }

  SourceLocation where_;
  StagedStore send_;
  Var piece_{"piece"};
  int64_t pieces_ = 0;
  Stmt work_;  ///< The arithmetic of one piece.
  Stmts set_up_, hold_;
  Expr is_held_;
};

/// Makes the sums wait, and drops the loops of the epilogue from `body`. Empty, with nothing changed, unless that costs
/// enough, and at least half of the sums fit in `spare` registers.
std::optional<Deferred> with_sums_waiting(Stmts& body, const For& products, int64_t spare, const Launch& launch,
                                          const Context& context) {
  constexpr double kFewestOperations = 8;  // For each element.
  constexpr int64_t kTemporaries = 8;
  constexpr int64_t kElementsInPiece = 8;  // Of a thread. Their arithmetic must end before a step's products do.
  const std::optional<Epilogue> epilogue = find_epilogue(body, launch, context);
  if (!epilogue || getenv("TG_NOLATE")) return std::nullopt;
  double operations = 0;
  walk(epilogue->steps, [&](const Stmt& stmt) { operations += operations_of(stmt); });
  const StagedStore store = *body.back().as<StagedStore>();
  const Layout& layout = store.compute.as<Parallel>()->layout.value();
  const int64_t box_bytes = layout.slots() * bytes_of(epilogue->sum.buffer->type);
  const int64_t waiting = std::min(store.boxes, (spare - kTemporaries) * kRegisterBytes / box_bytes);
  if (operations < kFewestOperations || 2 * waiting < store.boxes) return std::nullopt;

  // A piece is some values of the last digit of the slots, which must run along the rows.
  const Digit last = layout.slot_digits().back();
  const bool ends_rows = last.axis == 2 && last.extent * last.stride == layout.shape().back();
  const int64_t steps = products.extent.constant().value_or(INT32_MAX);
  int64_t pieces = ends_rows ? std::clamp<int64_t>(layout.slots() / kElementsInPiece, 1, last.extent) : 1;
  if (getenv("TG_PIECES")) pieces = atoi(getenv("TG_PIECES"));
  while (pieces > 1 && (last.extent % pieces != 0 || waiting * (pieces + 1) > steps)) --pieces;
  const Stmt boxes = body.back();
  body.resize(epilogue->first);
  body.push_back(boxes);
  return Deferred(store, *epilogue, waiting, pieces, boxes.where());
}

Stmt defer(const Stmt& stmt, int64_t most_registers, bool may_keep_sums, const Launch& launch, const Context& context) {
  const For& blocks = *stmt.as<For>();
  Stmts body = statements_of(blocks.body);
  const size_t place = std::ranges::find_if(body, only_multiplies) - body.begin();
  if (place == body.size() || !body.back().is<StagedStore>() || std::ranges::count_if(body, &Stmt::is<StagedStore>) > 1)
    return stmt;
  const Stmt products = body[place];
  const For& loop = *products.as<For>();
  const SourceLocation where = body.back().where();
  const int64_t most_in_arrays = most_registers - RegisterBudget::kConsumerScalars;
  const auto late = may_keep_sums
                        ? with_sums_waiting(body, loop, most_in_arrays - array_registers(products), launch, context)
                        : std::nullopt;
  Deferred deferred = late ? *late : Deferred(*body.back().as<StagedStore>(), where);
  deferred.remember(body);

  const Stmt one = deferred.tasks([&](const Expr& task) { return equal(task, loop.variable); });
  const Stmt all = deferred.tasks([](const Expr&) { return boolean(true); });
  const auto if_held = [&](const Expr& step, const Stmt& tasks) {
    return when(both(deferred.is_held(), step < deferred.task_count()), tasks);
  };
  const Stmt busy = products.with(&For::body, block({loop.body, if_held(loop.variable, one)}));
  bool uses_block = false;
  walk_exprs(all, [&](const Expr& node) {
    uses_block = uses_block || (node->op == Op::Variable && uses_definitions_of(node, stmt));
  });
  if (uses_block || array_registers(busy) > most_in_arrays)
    return late ? defer(stmt, most_registers, false, launch, context) : stmt;

  // A block that helps another leaves before it has anything to hold.
  const Stmt sent =
      jumps_out(blocks.body) ? assign(element_of(deferred.is_held()), boolean(false), stmt.where()) : Stmt();
  const Stmt left_over = deferred.tasks([&](const Expr& task) { return task >= loop.extent; });
  body[place] = block({busy, if_held(loop.extent, left_over), sent});
  context.report.schedule.push_back({where, "stores", late ? "deferred with their epilogue" : "deferred",
                                     "they run under the next block's products"});
  body.back() = deferred.hold();
  return block({deferred.set_up(), stmt.with(&For::body, block(body)), when(deferred.is_held(), all)});
}

}  // namespace

Launch defer_stores(Launch launch, const Context& context) {
  const auto budget = RegisterBudget::of(launch, context.target);
  // Where two blocks can share a processor, one's products already cover the other's stores.
  if (!budget || blocks_in_shared_memory(total_shared_bytes(launch.body), context.target) > 1) return launch;
  launch.body = rewrite_each<For>(launch.body, [&](const For& loop, const Stmt& stmt) {
    return loop.kind == For::Kind::Blocks
               ? defer(stmt, budget->after_trade(1, RegisterBudget::kComfortable), true, launch, context)
               : stmt;
  });
  return launch;
}

}  // namespace tegula
