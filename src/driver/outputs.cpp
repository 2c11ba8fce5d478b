#include "driver/outputs.h"

#include <algorithm>
#include <unordered_map>

#include "analysis/effects.h"
#include "analysis/facts.h"
#include "analysis/folds.h"
#include "ir/print.h"
#include "ir/traits.h"

namespace tegula {
namespace {

constexpr int kFilledByBlock = 4096;
constexpr int64_t kLongestSpelling = 256;

void require_results(const Program& program, const std::vector<size_t>& outputs) {
  Effects effects;
  for (const Launch& launch : program.launches) effects.add(effects_of(launch.body));
  const bool has_result = std::ranges::any_of(effects.writes, [&](const Buffer& written) {
    return written->scope == Scope::Global && std::ranges::count(program.workspaces, written) == 0;
  });
  for (const size_t index : outputs) {
    const Buffer& output = program.parameters[index].tensor;
    if (effects.writes.contains(output) || element_count(output).is(0)) continue;
    if (has_result && !effects.reads.contains(output)) continue;  // An option that is off may leave one untouched.
    throw Error(output->where ? output->where : program.where, "`{}` is allocated and returned, but `{}` {} it",
                output->name, program.name, has_result ? "only reads" : "never writes")
        .hint("store the result in it; if it is an input, take it out of out_idx");
  }
}

/// Null for an atomic that does not fold its operand into the element.
Expr neutral_value(const Atomic& atomic, DType type) {
  switch (atomic.kind) {
    case Atomic::Kind::Max: return identity(Combiner::Max, type);
    case Atomic::Kind::Min: return identity(Combiner::Min, type);
    case Atomic::Kind::BitAnd: return identity(Combiner::BitAnd, type);
    case Atomic::Kind::Load:
    case Atomic::Kind::Store: return {};
    default: return number(0, type);
  }
}

/// Finds what a tensor must start as, from the first launch that names it. It needs a value if that launch updates it
/// atomically, or reads it before any write. Loops are followed through their first iteration, and a write to any part
/// of the tensor counts for all of it.
class StartFinder {
 public:
  StartFinder(const Buffer& tensor, const Program& program, const Launch& launch)
      : tensor_(tensor),
        program_(program),
        facts_(Facts::on_entry(program, launch)),
        carriers_{tensor},
        has_handovers_(contains<Team>(launch.body) || any_of(launch.body, waits_for_others)) {
    if (has_handovers_) {
      for (const Var& block : launch.blocks) origin_.emplace_back(block, integer(0, block->type));
    }
    visit(launch.body, boolean(true));
  }

  /// Null if it needs none.
  Expr start() const {
    if (neutral_) return neutral_;
    // A read under a run-time option, such as `beta != 0`, is the caller's to avoid, unless it is part of a sum.
    const bool is_needed = combiner_ ? may_read_early_ || (is_read_ && !is_set_) : reads_early_;
    return is_needed ? identity(combiner_.value_or(Combiner::Add), tensor_->type) : Expr();
  }

 private:
  Expr spelled(const Expr& expr) const {
    return rewrite(expr, [&](const Expr& part) { return names_.contains(part.get()) ? names_.at(part.get()) : part; });
  }

  Expr at_first(const Expr& expr) const { return substitute(spelled(expr), first_iteration_); }

  bool depends_on_arguments(const Expr& test) const {
    return test->reads_memory || std::ranges::any_of(program_.parameters, [&](const Parameter& parameter) {
             return parameter.scalar && uses(test, parameter.scalar);
           });
  }

  void note_read(const Access& access, const Expr& test) {
    if (root(access.buffer) != tensor_) return;
    is_read_ = true;
    Expr reaches = test;
    for (size_t axis = 0; axis < access.starts.size(); ++axis)
      reaches = both(reaches, access.starts[axis] + access.extents[axis] > 0);
    // A later block or team may have waited for a write that stands further down.
    if (is_set_ || facts_.simplify(substitute(at_first(reaches), origin_)).is(0)) return;
    may_read_early_ = true;
    reads_early_ = reads_early_ || (!has_handovers_ && !depends_on_arguments(facts_.simplify(at_first(test))));
  }

  void visit_reads(const Expr& expr, const Expr& test) {
    if (!expr->reads_memory) return;
    if (expr->op == Op::Load)
      note_read({Access::Kind::Read, expr->buffer, expr->operands, Shape(expr->operands.size(), 1)}, test);
    for (size_t index = 0; index < expr->operands.size(); ++index) {
      const Expr guard = guard_of_operand(expr->op, expr->operands[0], index);
      visit_reads(expr->operands[index], guard ? both(test, guard) : test);
    }
  }

  /// The store as it is in the first iteration, without names.
  Store first_form(const Store& store) const { return {element_of(at_first(load(store.to))), at_first(store.value)}; }

  /// How `stmt` folds a value into what its destination holds, if it does.
  std::optional<Combiner> fold_of(const Stmt& stmt) const {
    if (const auto* reduce = stmt.as<Reduce>(); reduce && !reduce->clear) return reduce->combiner;
    if (const auto* gemm = stmt.as<Gemm>(); gemm && !facts_.prove(at_first(gemm->clear))) return Combiner::Add;
    if (!stmt.is<Store>()) return std::nullopt;
    const Store store = first_form(*stmt.as<Store>());
    if (const auto update = as_update(store)) return update->combiner;
    bool reads_old = false;
    walk_loads(store.value, [&](const Expr& node) { reads_old = reads_old || same(node, load(store.to)); });
    return reads_old ? std::optional(Combiner::Add) : std::nullopt;
  }

  bool is_old_value(const Expr& value) const {
    if (value->op == Op::Cast) return is_old_value(value->operands[0]);
    return value->op == Op::Load && carriers_.contains(root(value->buffer));
  }

  void visit_write(const Stmt& stmt, const Buffer& buffer) {
    if (const auto* atomic = stmt.as<Atomic>(); atomic && buffer == tensor_ && !neutral_)
      neutral_ = neutral_value(*atomic, tensor_->type);
    const auto combiner = carriers_.contains(buffer) ? fold_of(stmt) : std::nullopt;
    if (!combiner_) combiner_ = combiner;
    if (buffer == tensor_ && !combiner) is_set_ = true;
    if (const auto* copy = stmt.as<Copy>(); copy && root(copy->from.buffer) == tensor_) carriers_.insert(buffer);
    if (!stmt.is<Store>() || !may_read_early_) return;
    const Expr value = spelled(stmt.as<Store>()->value);
    if (is_old_value(value)) carriers_.insert(buffer);
    // As in `peak[i] = T.max(Peaks[i], x)`, which is stored back later.
    const auto is_old = [&](const Expr& side) { return is_old_value(side); };
    if (!combiner_ && (value->op == Op::Max || value->op == Op::Min) && std::ranges::any_of(value->operands, is_old))
      combiner_ = value->op == Op::Max ? Combiner::Max : Combiner::Min;
  }

  void visit(const Stmt& stmt, const Expr& test) {
    if (!stmt) return;
    visit_fields(stmt, {.expr = [&](const Expr& expr) { visit_reads(expr, test); }});
    for (const Access& access : own_accesses(stmt)) {
      const auto* gemm = stmt.as<Gemm>();
      if (access.kind != Access::Kind::Read) {
        visit_write(stmt, root(access.buffer));
      } else if (gemm || stmt.is<Copy, BulkCopy>()) {
        note_read(access, gemm && access.buffer == gemm->c.buffer ? both(test, negation(gemm->clear)) : test);
      }
    }
    if (const auto* let = stmt.as<Let>()) {
      if (const Expr value = spelled(let->value); value->size <= kLongestSpelling) names_[let->variable.get()] = value;
    }
    if (const auto* branch = stmt.as<If>()) {
      visit(branch->then, both(test, branch->condition));
      return visit(branch->otherwise, both(test, negation(branch->condition)));
    }
    const auto* loop = stmt.as<For>();
    if (loop) first_iteration_.emplace_back(loop->variable, integer(0, loop->variable->type));
    const Expr inside = loop ? both(test, loop->extent > 0) : test;
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { visit(inner, inside); }});
    if (loop) first_iteration_.pop_back();
  }

  const Buffer& tensor_;
  const Program& program_;
  Facts facts_;
  BufferSet carriers_;  ///< The tensor, and the tiles and variables that it was copied to.
  bool has_handovers_;
  Substitution origin_, first_iteration_;
  std::unordered_map<const ExprNode*, Expr> names_;
  bool is_read_ = false, is_set_ = false;
  bool may_read_early_ = false, reads_early_ = false;
  std::optional<Combiner> combiner_;  ///< Of the first statement that folds a value into a carrier.
  Expr neutral_;                      ///< Of the first such atomic.
};

Expr start_of(const Buffer& tensor, const Program& program) {
  if (bits_of(tensor->type) < 8) return {};  // Its plain stores are atomics too.
  for (const Launch& launch : program.launches) {
    if (effects_of(launch.body).touches(tensor)) return StartFinder(tensor, program, launch).start();
  }
  return {};
}

Launch fill_launch(const Buffer& tensor, const Expr& value, const SourceLocation& where) {
  const Var block("block"), lane("i");
  const Expr count = element_count(tensor);
  Expr position = block * kFilledByBlock + lane;
  Element element{flat_view(tensor, tensor->type, count), {position}};
  if (!tensor->strides.empty()) {
    element = {tensor, Exprs(tensor->shape.size())};
    for (size_t axis = tensor->shape.size(); axis-- > 0; position = position / tensor->shape[axis]) {
      element.indices[axis] = axis == 0 ? position : position % tensor->shape[axis];
    }
  }
  return {.where = where,
          .blocks = {block},
          .grid = {cast(DType::Int32, (count + (kFilledByBlock - 1)) / kFilledByBlock)},
          .body = {Parallel{{lane}, {kFilledByBlock}, {Store{element, value}, where}}, where}};
}

}  // namespace

std::vector<size_t> find_outputs(const Program& program, const std::vector<int64_t>& out_idx) {
  const auto count = static_cast<int64_t>(program.parameters.size());
  std::vector<size_t> outputs;
  for (const int64_t given : out_idx) {
    if (given < -count || given >= count) {
      throw Error(program.where, "out_idx has {}, but `{}` has {} parameters", given, program.name, count);
    }
    const size_t index = floor_modulo(given, count);
    const Parameter& parameter = program.parameters[index];
    if (!parameter.tensor) {
      throw Error(program.where, "out_idx has {}, but parameter `{}` is a scalar", given, to_string(parameter.scalar));
    }
    if (std::ranges::count(outputs, index) != 0) {
      throw Error(program.where, "out_idx names parameter `{}` twice", parameter.tensor->name);
    }
    outputs.push_back(index);
  }
  require_results(program, outputs);
  return outputs;
}

Program start_accumulators(Program program, const std::vector<size_t>& outputs) {
  std::vector<Launch> fills;
  const auto start = [&](const Buffer& tensor) {
    const Expr value = start_of(tensor, program);
    if (value) fills.push_back(fill_launch(tensor, value, tensor->where ? tensor->where : program.where));
  };
  for (const size_t index : outputs) start(program.parameters[index].tensor);
  for (const Buffer& workspace : program.workspaces) start(workspace);
  // A launch that may start early must still see the fills.
  if (!fills.empty() && any_of(program.launches.front().body, waits_for_last_launch)) {
    Launch& first = program.launches.front();
    first.body = block({{GridDependency{GridDependency::Kind::Wait}, first.where}, first.body});
  }
  program.launches.insert(program.launches.begin(), fills.begin(), fills.end());
  return program;
}

}  // namespace tegula
