// Gives a Parallel the result of running its iterations one after another, where several of them add into one place.
//
//   parallel i, j: s[i] += x[i, j]        =>   updates of a partial fragment if s is a fragment, and otherwise atomics
//   parallel i: total += x[i]; use total  =>   updates of a partial fragment, whose sum joins `total`
//
// If iterations meet at an element in any other way, one thread runs all those that may. That is not done where only
// the data could make them meet, since it would slow a walk through a permutation. Runs before `add_threads`, which
// asks whether the program keeps each thread's share.
#include <algorithm>
#include <utility>

#include "analysis/collisions.h"
#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/folds.h"
#include "analysis/shares.h"
#include "ir/loops.h"
#include "passes/normalise/normalise.h"
#include "target/atomics.h"

namespace tegula {
namespace {

/// Writes `old = s[k]; s[k] = old + x` as one store.
Stmt without_old_values(const Stmt& loop) {
  return rewrite_each<Block>(loop, [](const Block& sequence, const Stmt&) {
    Stmts steps = sequence.body;
    for (size_t last = steps.size(); last-- > 0;) {
      for (size_t first = last; first-- > 0 && steps[last].is<Store>() && steps[first].is<Let>();) {
        const Let let = *steps[first].as<Let>();
        const Element& to = steps[last].as<Store>()->to;
        const auto is_user = [&](const Stmt& step) { return uses(step, let.variable); };
        const auto is_named = [&](const Stmt& step) {
          return step.is<Let>() && effects_of(step).reads.contains(root(to.buffer));
        };
        const auto end = steps.begin() + static_cast<ptrdiff_t>(first) + 1;
        if (to.buffer->scope == Scope::Local || std::none_of(steps.begin(), end, is_named)) break;
        if (!is_user(steps[last]) || std::ranges::count_if(steps, is_user) != 1 || uses(load(to), let.variable))
          continue;
        steps[last] = substitute(steps[last], {{let.variable, let.value}});
        steps.erase(end - 1);
        --last;
      }
    }
    return block(steps);
  });
}

/// A loop, and what must run around it.
struct Gathered {
  Stmt loop;
  Stmts before, after;

  Stmt whole() const { return block({block(before), loop, block(after)}); }

  /// Gathers the updates of `buffer`, or those of its one element at `place`.
  void by_partial(const Buffer& buffer, Combiner combiner, const Exprs& place = {}) {
    const SourceLocation where = loop.where();
    const Shape shape = place.empty() ? constant_shape(buffer) : Shape{1};
    const Buffer partial = changed(make_buffer(buffer->name + "_partial", buffer->type, Scope::Fragment, shape, where),
                                   [](BufferNode& node) { node.partial = true; });
    loop = rewrite_each<Store>(loop, [&](const Store& store, const Stmt& stmt) {
      if (store.to.buffer != buffer || (!place.empty() && !same(store.to.indices, place))) return stmt;
      Update update = as_update(store).value();
      update.to = {partial, place.empty() ? store.to.indices : Exprs{0}};
      return Stmt(update, stmt.where());
    });
    const auto join = [&](const Exprs& at) {
      const Element whole{buffer, place.empty() ? at : place};
      return assign(whole, combine(combiner, load(whole), load({partial, at})), where);
    };
    const auto join_slot = [&](const Expr& slot) { return join(unravel(slot, shape)); };
    before.emplace_back(Fill{Region::whole(partial), identity(combiner, buffer->type)}, where);
    after.emplace_back(Combine{partial, combiner}, where);
    after.push_back(buffer->scope == Scope::Local ? repeat("slot", volume(shape), join_slot, For::kUnrollFully)
                                                  : parallel(shape, join, where));
  }

  void by_atomics(const Buffer& buffer, Atomic::Kind kind) {
    Buffer place = buffer;
    if (buffer->scope == Scope::Fragment) {
      place = make_buffer(buffer->name + "_shared", buffer->type, Scope::Shared, constant_shape(buffer), loop.where());
      before.push_back(copy_whole(buffer, place, loop.where()));
      after.push_back(copy_whole(place, buffer, loop.where()));
    }
    loop = rewrite_each<Store>(loop, [&](const Store& store, const Stmt& stmt) {
      if (store.to.buffer != buffer) return stmt;
      return Stmt(Atomic{kind, {place, store.to.indices}, as_update(store).value().value}, stmt.where());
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

std::optional<Atomic::Kind> atomic_for(Combiner combiner, const Buffer& buffer, const Target& target) {
  if (bits_of(buffer->type) < 8 || bits_of(buffer->type) > widest_atomic(target) || buffer->type == DType::Bool)
    return std::nullopt;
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

void gather_elements(Gathered& gathered, const Context& context) {
  const Stmt plain = without_old_values(gathered.loop);
  const Parallel& loop = *plain.as<Parallel>();
  const auto iterations = constant_extents(loop);
  auto collisions = collisions_in(loop);
  std::erase_if(collisions,
                [&](const auto& entry) { return !entry.second.is_expected && !only_combines(loop.body, entry.first); });
  if (!collisions.empty()) gathered.loop = plain;
  std::set<size_t> serial_axes;
  for (auto& [buffer, collision] : collisions) {
    const auto combiner = only_combines(loop.body, buffer);
    const bool is_scattered = !collision.is_expected || is_indexed_by_data(loop.body, buffer);
    // A partial result for each element of a fragment that is larger than the loop would cost more than the loop.
    const bool is_partial = combiner && buffer->scope == Scope::Fragment && !is_scattered &&
                            (!iterations || volume(constant_shape(buffer)) < volume(*iterations));
    // Where the indices show which iterations meet, the others keep their threads. So only the cheapest atomics pay.
    const bool suits_atomics = is_scattered || (bits_of(buffer->type) == 32 && buffer->scope != Scope::Fragment);
    const auto atomic = combiner && suits_atomics ? atomic_for(*combiner, buffer, context.target) : std::nullopt;
    if (is_partial) gathered.by_partial(buffer, *combiner);
    if (atomic) gathered.by_atomics(buffer, *atomic);
    if (!is_partial && !atomic) serial_axes.merge(collision.axes);
    const char* choice = is_partial ? "gathered as a reducer" : atomic ? "updated atomically" : "updated by one thread";
    context.report.schedule.push_back({plain.where(), buffer->name, choice,
                                       text("several iterations {}update one element", is_scattered ? "may " : "")});
  }
  if (!serial_axes.empty()) gathered.in_one_thread(serial_axes);
}

void gather_variable(Gathered& gathered, const Share& share, Report& report) {
  if (only_gathers(share.loop, share.variable)) {
    if (const auto combiner = only_combines(share.loop, share.variable)) {
      gathered.by_partial(share.variable, *combiner);
    } else {
      for (const Update& update : only_updates(share.loop, share.variable)) {
        const auto is_left = [&](const Update& left) { return same(left.to.indices, update.to.indices); };
        if (std::ranges::any_of(only_updates(gathered.loop, share.variable), is_left))
          gathered.by_partial(share.variable, update.combiner, update.to.indices);
      }
    }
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
    if (launch.threads > 1 && !uses(stmt.as<Parallel>()->body, launch.thread)) gather_elements(gathered, context);
    return gathered.whole();
  };
  if (launch.body) launch.body = visit(launch.body);
  return launch;
}

}  // namespace tegula
