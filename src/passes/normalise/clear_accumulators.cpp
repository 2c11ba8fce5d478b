// Starts a tile or a local array from zero, or from the identity of its maximum or minimum, if the program adds into it
// before anything has written it. One that the program reads and never writes holds zeros.
//
//   for k: gemm(a, b, c)   =>   fill(c, 0); for k: gemm(a, b, c)
//
// Loops are followed through their first iteration, and a write to any part of a buffer counts for all of it. So a
// program that sets its accumulators gets nothing more. Runs before `fold_clears`, which may fold the fill away.
#include <algorithm>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/folds.h"
#include "analysis/implication.h"
#include "ir/loops.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

template <class Value>
using PerBuffer = std::map<Buffer, Value, BufferOrder>;

Combiner combiner_in(const Stmt& stmt) {
  if (const auto* reduce = stmt.as<Reduce>()) return reduce->combiner;
  if (const auto* atomic = stmt.as<Atomic>(); atomic && atomic->kind == Atomic::Kind::Max) return Combiner::Max;
  if (const auto* atomic = stmt.as<Atomic>(); atomic && atomic->kind == Atomic::Kind::Min) return Combiner::Min;
  const auto update = stmt.is<Store>() ? as_update(*stmt.as<Store>()) : std::nullopt;
  return update ? update->combiner : Combiner::Add;
}

class UnsetFinder {
 public:
  UnsetFinder(const Launch& launch, const Facts& facts) : facts_(facts), on_thread_(Dependence::on_thread(launch)) {
    visit(launch.body);
  }

  /// The first statement that adds into each buffer, of those that may do so before it is set.
  PerBuffer<Stmt> early;
  /// The same for all buffers, and those that something sets.
  PerBuffer<Stmt> first;
  BufferSet ever_set;

 private:
  using Conditions = PerBuffer<Expr>;

  Expr at_first(const Expr& expr) const { return substitute(expr, first_iteration_); }

  Expr is_set(const Buffer& buffer) const {
    Expr condition = boolean(false);
    for (const Conditions& scope : set_if_) {
      if (const auto found = scope.find(buffer); found != scope.end()) condition = either(condition, found->second);
    }
    return condition;
  }

  void note_set(const Buffer& buffer, const Expr& condition) {
    constexpr int64_t kLargestCondition = 256;
    Expr& known = set_if_.back().try_emplace(buffer, boolean(false)).first->second;
    known = either(known, condition);
    if (known->size > kLargestCondition || implies({}, known, facts_)) known = boolean(true);
  }

  /// The unset buffers that `expr` reads, also through names.
  BufferSet read_by(const Expr& expr) const {
    BufferSet read;
    walk(expr, [&](const Expr& node) {
      if (node->op == Op::Load && node->buffer->scope != Scope::Global) read.insert(root(node->buffer));
      if (const auto named = behind_.find(node.get()); named != behind_.end())
        read.insert(named->second.begin(), named->second.end());
    });
    return read;
  }

  /// Under what condition `stmt` sets `buffer` without reading it.
  Expr sets_afresh(const Stmt& stmt, const Buffer& buffer) const {
    if (const auto* gemm = stmt.as<Gemm>()) return facts_.simplify(at_first(gemm->clear));
    if (const auto* reduce = stmt.as<Reduce>()) return boolean(reduce->clear);
    if (const auto* atomic = stmt.as<Atomic>()) return boolean(atomic->kind == Atomic::Kind::Store);
    const auto* store = stmt.as<Store>();
    return boolean(!store || !read_by(store->value).contains(buffer) ||
                   !read_by(at_first(store->value)).contains(buffer));
  }

  void visit_write(const Stmt& stmt, const Buffer& buffer) {
    if (buffer->scope == Scope::Global || (ever_set.contains(buffer) && is_set(buffer).is(1))) return;
    const Expr afresh = sets_afresh(stmt, buffer);
    if (!afresh.is(0)) ever_set.insert(buffer);
    if (!afresh.is(1)) first.try_emplace(buffer, stmt);
    if (later_ == 0 && !implies(tests_, either(afresh, is_set(buffer)), facts_)) early.try_emplace(buffer, stmt);
    note_set(buffer, boolean(true));
  }

  Conditions visit_side(const Stmt& side, const Expr& test) {
    const int skipped = test.is(0) ? 1 : 0;
    later_ += skipped;
    tests_.push_back(test);
    set_if_.emplace_back();
    visit(side);
    Conditions set = std::move(set_if_.back());
    set_if_.pop_back();
    tests_.pop_back();
    later_ -= skipped;
    return set;
  }

  void visit_branch(const If& branch) {
    const Expr test = facts_.simplify(at_first(branch.condition));
    const Conditions then = visit_side(branch.then, test);
    const Conditions otherwise = visit_side(branch.otherwise, negation(test));
    for (const auto& [buffer, condition] : then) {
      const auto other = otherwise.find(buffer);
      note_set(buffer, other != otherwise.end() && same(other->second, condition) ? condition : both(test, condition));
    }
    for (const auto& [buffer, condition] : otherwise) note_set(buffer, both(negation(test), condition));
  }

  void visit(const Stmt& stmt) {
    if (!stmt) return;
    // A test that threads or iterations disagree on only says which part of a buffer is written.
    if (const auto* branch = stmt.as<If>(); branch && parallel_ == 0 && !on_thread_.of(branch->condition))
      return visit_branch(*branch);
    if (const auto* let = stmt.as<Let>()) {
      BufferSet read = read_by(at_first(let->value));
      std::erase_if(read, [&](const Buffer& buffer) { return is_set(buffer).is(1); });
      if (!read.empty()) behind_[let->variable.get()] = read;
    }
    for (const Access& access : own_accesses(stmt)) {
      if (access.kind != Access::Kind::Read) visit_write(stmt, root(access.buffer));
    }
    const auto* loop = stmt.as<For>();
    if (loop) first_iteration_.emplace_back(loop->variable, integer(0, loop->variable->type));
    parallel_ += stmt.is<Parallel>() ? 1 : 0;
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { visit(inner); }});
    parallel_ -= stmt.is<Parallel>() ? 1 : 0;
    if (loop) first_iteration_.pop_back();
  }

  const Facts& facts_;
  Dependence on_thread_;
  std::vector<Conditions> set_if_{1};  ///< For each open branch, what it has set so far.
  Exprs tests_;                        ///< Of those branches.
  Substitution first_iteration_;
  std::map<const ExprNode*, BufferSet> behind_;
  int later_ = 0;  ///< Open branches that the first iteration does not take.
  int parallel_ = 0;
};

/// Puts `fill` as late as it can go: into each team or branch that holds all uses, and into `loops` loops.
Stmt fill_before_use(const Stmt& body, const Stmt& fill, int loops) {
  const Buffer& buffer = fill.as<Fill>()->to.buffer;
  const auto is_user = [&](const Stmt& stmt) { return buffers_in(stmt).contains(buffer); };
  Stmts statements = statements_of(body);
  const auto user = std::ranges::find_if(statements, is_user);
  if (user == statements.end()) return body;
  bool tests_it = false;
  visit_fields(*user, {.expr = [&](const Expr& expr) { tests_it = tests_it || effects_of(expr).touches(buffer); }});
  const bool repeats = user->is<For, While>();
  const bool can_enter = !tests_it && is_collective(*user) && (repeats ? loops > 0 : user->is<If, Team>());
  if (can_enter && std::none_of(user + 1, statements.end(), is_user)) {
    *user = map_fields(
        *user, {.stmt = [&](const Stmt& inner) { return fill_before_use(inner, fill, loops - (repeats ? 1 : 0)); }});
  } else {
    statements.insert(user, fill);
  }
  return block(statements);
}

Stmt fill_local(const Buffer& buffer, const Expr& value, const SourceLocation& where) {
  const Shape shape = constant_shape(buffer);
  return repeat(
      "slot", volume(shape),
      [&](const Expr& slot) {
        return assign({buffer, unravel(slot, shape)}, value, where);
      },
      For::kUnrollFully);
}

/// The first statement that reads each tile or local array which nothing writes.
PerBuffer<Stmt> never_written(const Stmt& body) {
  const BufferSet written = effects_of(body).writes;
  PerBuffer<Stmt> readers;
  const std::function<void(const Stmt&)> visit = [&](const Stmt& stmt) {
    if (const auto* loop = stmt.as<For>(); loop && loop->extent.constant().value_or(1) <= 0) return;
    // Foreign code may be given a buffer as its own scratch memory.
    for (const Access& access : stmt.is<Foreign>() ? std::vector<Access>() : own_accesses(stmt)) {
      const Buffer& buffer = root(access.buffer);
      const bool is_plain = buffer->scope != Scope::Global && buffer->scope != Scope::Tensor && !buffer->tiles &&
                            buffer->arrivals.empty() && !element_count(buffer).is(0);
      if (is_plain && !written.contains(buffer)) readers.try_emplace(buffer, stmt);
    }
    visit_fields(stmt, {.stmt = visit});
  };
  if (body) visit(body);
  return readers;
}

Stmt with_start(const Stmt& body, const Buffer& buffer, const Expr& start, int loops, const SourceLocation& where) {
  if (buffer->scope != Scope::Local) return fill_before_use(body, {Fill{Region::whole(buffer), start}, where}, loops);
  return rewrite_each<Allocate>(body, [&](const Allocate& node, const Stmt& stmt) {
    return node.buffer == buffer ? block({stmt, fill_local(buffer, start, where)}) : stmt;
  });
}

}  // namespace

Launch clear_accumulators(Launch launch, const Context& context) {
  const Facts facts = context.facts(launch);
  const UnsetFinder found(launch, facts);
  // One team may set a shared tile for another that stands before it in the source.
  const bool is_in_order = !contains<Team, AwaitPhase>(launch.body);
  for (const auto& entry : found.first) {
    const Buffer& buffer = entry.first;
    const bool is_ever_set = found.ever_set.contains(buffer);
    if (is_ever_set && (!found.early.contains(buffer) || (buffer->scope == Scope::Shared && !is_in_order))) continue;
    const SourceLocation& where = entry.second.where();
    const Expr start = identity(combiner_in(entry.second), buffer->type);
    launch.body = with_start(launch.body, buffer, start, is_ever_set ? 0 : buffer->loops_around, where);
    context.report.schedule.push_back({where, buffer->name, "cleared first", "this may add to it before it is set"});
  }
  for (const auto& [buffer, reader] : never_written(launch.body)) {
    launch.body = with_start(launch.body, buffer, number(0, buffer->type), 0, reader.where());
    context.report.schedule.push_back({reader.where(), buffer->name, "cleared first", "nothing writes it"});
  }
  return launch;
}

}  // namespace tegula
