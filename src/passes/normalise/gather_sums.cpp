// Gives a Parallel the result of running its iterations one after another, where several of them add into one place.
//
//   parallel i, j: s[i] += x[i, j]        =>   updates of a partial fragment if s is a fragment, and otherwise atomics
//   parallel i: total += x[i]; use total  =>   updates of a partial fragment, whose sum joins `total`
//
// If iterations meet at an element in any other way, one thread runs all those that may. Runs before `add_threads`,
// which asks whether the program keeps each thread's share.
#include <algorithm>
#include <utility>

#include "analysis/collisions.h"
#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/folds.h"
#include "analysis/shares.h"
#include "ir/loops.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

/// How `body` combines values into `buffer`, if it does nothing else with it.
std::optional<Combiner> only_combines(const Stmt& body, const Buffer& buffer) {
  std::set<Combiner> combiners;
  const bool does_more = any_of(body, [&](const Stmt& stmt) {
    const auto is_own = [&](const Access& access) { return root(access.buffer) == buffer; };
    const auto accesses = std::ranges::count_if(own_accesses(stmt), is_own);
    if (accesses == 0) return false;
    const auto update = stmt.is<Store>() ? as_update(*stmt.as<Store>()) : std::nullopt;
    if (update) combiners.insert(update->combiner);
    return !update || update->to.buffer != buffer || accesses != 2;
  });
  return does_more || combiners.size() != 1 ? std::nullopt : std::optional(*combiners.begin());
}

Stmt with_updates(const Stmt& loop, const Buffer& buffer,
                  const std::function<Stmt(Update, const SourceLocation&)>& make) {
  return rewrite_each<Store>(loop, [&](const Store& store, const Stmt& stmt) {
    return store.to.buffer == buffer ? make(as_update(store).value(), stmt.where()) : stmt;
  });
}

/// A loop, and what must run around it.
struct Gathered {
  Stmt loop;
  Stmts before, after;

  Stmt whole() const { return block({block(before), loop, block(after)}); }

  void by_partial(const Buffer& buffer, Combiner combiner) {
    const SourceLocation where = loop.where();
    const Shape shape = constant_shape(buffer);
    const Buffer partial = changed(make_buffer(buffer->name + "_partial", buffer->type, Scope::Fragment, shape, where),
                                   [](BufferNode& node) { node.partial = true; });
    loop = with_updates(loop, buffer, [&](Update update, const SourceLocation& line) {
      update.to.buffer = partial;
      return Stmt(update, line);
    });
    const auto join = [&](const Exprs& at) {
      return assign({buffer, at}, combine(combiner, load({buffer, at}), load({partial, at})), where);
    };
    before.emplace_back(Fill{Region::whole(partial), identity(combiner, buffer->type)}, where);
    after.emplace_back(Combine{partial, combiner}, where);
    after.push_back(buffer->scope == Scope::Local ? join({0}) : parallel(shape, join, where));
  }

  void by_atomics(const Buffer& buffer, Atomic::Kind kind) {
    loop = with_updates(loop, buffer, [&](const Update& update, const SourceLocation& line) {
      return Stmt(Atomic{kind, update.to, update.value}, line);
    });
  }

  void in_one_thread(const std::set<size_t>& axes) {
    Parallel nest = *loop.as<Parallel>();
    for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
      const Var counter = std::exchange(nest.axes[*axis], Var("once"));
      nest.body = {For{counter, std::exchange(nest.extents[*axis], 1), nest.body}, loop.where()};
    }
    nest.layout.reset();
    nest.annotated = false;
    loop = {nest, loop.where()};
  }
};

std::optional<Atomic::Kind> atomic_for(Combiner combiner, const Buffer& buffer) {
  if (bits_of(buffer->type) != 32 || buffer->scope == Scope::Fragment) return std::nullopt;
  switch (combiner) {
    case Combiner::Add: return Atomic::Kind::Add;
    case Combiner::Max: return Atomic::Kind::Max;
    case Combiner::Min: return Atomic::Kind::Min;
    case Combiner::BitOr: return Atomic::Kind::BitOr;
    default: return std::nullopt;
  }
}

bool is_indexed_by_data(const Stmt& body, const Buffer& buffer) {
  const auto on_data = Dependence::on_data(body);
  return any_of(body, [&](const Stmt& stmt) {
    const auto* store = stmt.as<Store>();
    return store && store->to.buffer == buffer &&
           std::ranges::any_of(store->to.indices, [&](const Expr& index) { return on_data.of(index); });
  });
}

void gather_elements(Gathered& gathered, Report& report) {
  const Parallel loop = *gathered.loop.as<Parallel>();
  const Collisions collisions = collisions_in(loop);
  const auto iterations = constant_extents(loop);
  bool needs_one_thread = false;
  for (const Buffer& buffer : collisions.buffers) {
    const auto combiner = only_combines(loop.body, buffer);
    const auto atomic = combiner ? atomic_for(*combiner, buffer) : std::nullopt;
    // A partial result for each element of a fragment that is larger than the loop would cost more than the loop.
    const bool is_partial = combiner && buffer->scope == Scope::Fragment && !is_indexed_by_data(loop.body, buffer) &&
                            (!iterations || volume(constant_shape(buffer)) < volume(*iterations));
    if (is_partial) gathered.by_partial(buffer, *combiner);
    if (atomic) gathered.by_atomics(buffer, *atomic);
    needs_one_thread = needs_one_thread || (!is_partial && !atomic);
    const char* choice = is_partial ? "gathered as a reducer" : atomic ? "updated atomically" : "updated by one thread";
    report.schedule.push_back({gathered.loop.where(), buffer->name, choice, "several iterations update one element"});
  }
  if (needs_one_thread) gathered.in_one_thread(collisions.axes);
}

void gather_variable(Gathered& gathered, const Share& share, Report& report) {
  if (const auto combiner = only_combines(share.loop, share.variable)) {
    gathered.by_partial(share.variable, *combiner);
    report.schedule.push_back(
        {share.loop.where(), share.variable->name, "gathered as a reducer", "all iterations add to it"});
  } else if (share.needs_whole) {
    throw Error(share.needs_whole.where(),
                "threads disagree on `{}` here, since each ran only some iterations of the T.Parallel at {}",
                share.variable->name, share.loop.where().brief())
        .hint("gather it with T.alloc_reducer, or make that loop T.serial");
  }
}

}  // namespace

Launch gather_sums(Launch launch, const Context& context) {
  std::multimap<const void*, Share> shares;
  for (const Share& share : shares_in(launch)) {
    if (!share.is_kept) shares.emplace(share.loop.id(), share);
  }
  const std::function<Stmt(const Stmt&)> visit = [&](const Stmt& stmt) {
    if (!stmt.is<Parallel>()) return map_fields(stmt, {.stmt = visit});
    Gathered gathered{stmt};
    const auto [first, last] = shares.equal_range(stmt.id());
    for (auto share = first; share != last; ++share) gather_variable(gathered, share->second, context.report);
    // A loop that reads the thread index has its own idea of who updates what.
    if (launch.threads > 1 && !uses(stmt.as<Parallel>()->body, launch.thread))
      gather_elements(gathered, context.report);
    return gathered.whole();
  };
  if (launch.body) launch.body = visit(launch.body);
  return launch;
}

}  // namespace tegula
