#include "ir/verify.h"

#include <algorithm>

#include "ir/loops.h"
#include "ir/print.h"
#include "ir/visit.h"
#include "target/target.h"

namespace tegula {
namespace {

void require(bool holds, std::string_view rule, std::string_view stage, const Stmt& stmt) {
  if (!holds) internal_error(text("after {}: {}, in\n{}", stage, rule, to_string(stmt)), stmt.where());
}

/// The rules that hold at all times.
class Verifier {
 public:
  Verifier(const Program& program, const Launch& launch, std::string_view stage) : stage_(stage) {
    for (const auto& [tensor, scalar] : program.parameters) {
      visible_.push_back(tensor ? static_cast<const void*>(tensor.get()) : scalar.get());
    }
    for (const Buffer& workspace : program.workspaces) visible_.push_back(workspace.get());
    for (const auto& group :
         {program.symbols, launch.blocks, {launch.thread, launch.warp, launch.lane, launch.launched}}) {
      for (const Var& variable : group) visible_.push_back(variable.get());
    }
  }

  void check_scope(const Stmt& body) {
    const size_t outer = visible_.size();
    for (const Stmt& stmt : statements_of(body)) check(stmt);
    visible_.resize(outer);
  }

 private:
  void require(bool holds, std::string_view rule) const { tegula::require(holds, rule, stage_, current_); }

  bool is_visible(const void* thing) const { return std::ranges::find(visible_, thing) != visible_.end(); }

  void define(const void* thing) {
    require(!is_visible(thing), "a name is defined twice");
    visible_.push_back(thing);
  }

  void check(const Buffer& buffer) const {
    const bool implicit = buffer->scope != Scope::Global && buffer->scope != Scope::Local;
    require(implicit || is_visible(root(buffer).get()), text("`{}` is not in scope", buffer->name));
    require(buffer->scope == root(buffer)->scope && !root(buffer)->base, "a view disagrees with its base");
  }

  void check(const Element& element) const {
    require(element.indices.size() == (element.placed ? 1 : element.buffer->shape.size()), "wrong number of indices");
    for (const Expr& index : element.indices) require(is_integer(index->type), "an index is no integer");
  }

  void check(const Expr& node) const {
    const Exprs& operands = node->operands;
    require(bits_of(node->type) >= 8 || node->type == DType::Bool, "a value has a 4-bit type");
    if (node->op == Op::Variable) {
      require(is_visible(node.get()), text("`{}` is not in scope", node->name));
    } else if (node->op == Op::Load) {
      check(node->buffer);
      check(element_of(node));
    } else if (node->op == Op::Select) {
      require(operands[0]->type == DType::Bool, "a condition is no bool");
    } else if (node->op == Op::And || node->op == Op::Or || node->op == Op::Not) {
      require(node->type == DType::Bool, "logic on something other than bools");
    } else if (node->op == Op::Divide) {
      require(is_float(node->type), "true division of integers");
    }
  }

  void check_rules(const Stmt& stmt) const {
    require(!stmt.is<Block>(), "a Block directly holds a Block");
    if (const auto* store = stmt.as<Store>()) {
      check(store->to);
      require(store->value->type == store->to.buffer->type, "a stored value has another type than its buffer");
    } else if (const auto* let = stmt.as<Let>()) {
      require(let->variable->type == let->value->type, "a value has another type than its variable");
    } else if (const auto* branch = stmt.as<If>()) {
      require(branch->condition->type == DType::Bool, "a condition is no bool");
    } else if (const auto* loop = stmt.as<For>()) {
      require(!loop->extent->reads_memory, "a loop's extent reads memory");
    } else if (const auto* tile_loop = stmt.as<Parallel>()) {
      require(!is_collective(tile_loop->body), "a Parallel holds a tile operation");
      require(!tile_loop->layout || tile_loop->layout->shape() == constant_extents(*tile_loop),
              "a layout has another shape than its loop");
    } else if (const auto copy = copy_of(stmt)) {
      require(copy->from.squeezed() == copy->to.squeezed(), "the sides of a copy differ in extent");
    } else if (stmt.is<Jump>()) {
      require(in_loop_, "a jump has no loop");
    }
  }

  void check(const Stmt& stmt) {
    current_ = stmt;
    check_rules(stmt);
    const FieldVisit in_exprs{.expr = [&](const Expr& expr) { walk(expr, [&](const Expr& node) { check(node); }); }};
    if (!stmt.is<StagedStore>()) visit_fields(stmt, in_exprs);
    if (const auto* allocate = stmt.as<Allocate>()) define(allocate->buffer.get());

    const size_t outer = visible_.size();
    const bool was_in_loop = in_loop_;
    in_loop_ = stmt.is<For, While>() || (in_loop_ && !stmt.is<Parallel, Team>());
    visit_fields(stmt, {.buffer = [&](const Buffer& buffer) { check(buffer); },
                        .definition = [&](const Var& variable) { define(variable.get()); }});
    if (stmt.is<StagedStore>()) visit_fields(stmt, in_exprs);  // Which boxes are due is in terms of its own variable.
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { check_scope(inner); }});
    in_loop_ = was_in_loop;
    if (stmt.is<For, Parallel, StagedStore>()) visible_.resize(outer);
  }

  std::string_view stage_;
  std::vector<const void*> visible_;
  Stmt current_;
  bool in_loop_ = false;
};

/// What each phase promises to those after it.
class ExitRules {
 public:
  ExitRules(std::string_view stage, Phase done, int64_t shared_bytes)
      : stage_(stage), done_(done), shared_bytes_(shared_bytes) {}

  /// `role` is that of the team around `body`.
  void check(const Stmt& body, Team::Role role) {
    const Stmts sequence = statements_of(body);
    for (size_t index = 0; index < sequence.size(); ++index) {
      const Stmt stmt = current_ = sequence[index];
      const std::optional<Phase> removed_by = traits_of(stmt).removed_by;
      // The host's emitter has a GEMM of its own.
      require(!removed_by || *removed_by > done_ || (done_ == Phase::Tasks && stmt.is<Gemm>()),
              "a statement has outlived the phase that removes it");
      if (is_past(Phase::Normalise)) after_normalise(stmt);
      if (is_past(Phase::Select)) after_select(stmt);
      if (is_past(Phase::Schedule)) after_schedule(stmt, role);
      if (is_past(Phase::Layouts)) after_layouts(stmt);
      if (is_past(Phase::Synchronise))
        after_synchronise(stmt, index + 1 < sequence.size() ? sequence[index + 1] : Stmt());
      if (done_ >= Phase::Lower) after_lower(stmt);
      const auto* team = stmt.as<Team>();
      const Team::Role inside = team && team->role != Team::Role::Plain ? team->role : role;
      visit_fields(stmt, {.stmt = [&](const Stmt& inner) { check(inner, inside); }});
    }
  }

 private:
  bool is_past(Phase phase) const { return done_ >= phase && done_ != Phase::Tasks; }
  void require(bool holds, std::string_view rule) const { tegula::require(holds, rule, stage_, current_); }

  /// The statement without those inside it.
  static Stmt alone(const Stmt& stmt) {
    return map_fields(stmt, {.stmt = [](const Stmt&) { return Stmt(); }});
  }

  void after_normalise(const Stmt& stmt) const {
    if (const auto* loop = stmt.as<Parallel>())
      require(constant_extents(*loop).has_value(), "a Parallel has a run-time extent");
  }

  void after_select(const Stmt& stmt) const {
    const auto* gemm = stmt.as<Gemm>();
    if (!gemm) return;
    require(gemm->unit != nullptr, "a GEMM has no unit");
    const Buffer& sums = root(gemm->c.buffer);
    require(sums->scope == Scope::Fragment ? sums->layout.has_value() : sums->scope == Scope::Tensor,
            "a GEMM's sums are neither a fragment with a layout nor in tensor memory");
  }

  void after_schedule(const Stmt& stmt, Team::Role role) {
    if (const auto* team = stmt.as<Team>(); team && team->role == Team::Role::Producer) {
      require(++producers_ == 1, "there are two producer teams");
    } else if (const auto* step = stmt.as<RingStep>()) {
      const Team::Role own = step->kind == RingStep::Kind::Acquire ? Team::Role::Producer : Team::Role::Consumer;
      require(role == own || role == Team::Role::Issuer, "a ring's step is in the wrong team");
    }
  }

  void after_layouts(const Stmt& stmt) const {
    require(!stmt.is<Parallel>() || stmt.as<Parallel>()->layout, "a Parallel has no layout");
    for (const Buffer& buffer : buffers_in(alone(stmt)))
      require(buffer->scope != Scope::Fragment || buffer->layout || buffer->tiles, "a fragment has no layout");
  }

  void after_synchronise(const Stmt& stmt, const Stmt& next) const {
    for (const Buffer& buffer : buffers_in(alone(stmt))) {
      require(buffer->scope != Scope::Shared ||
                  (buffer->offset >= 0 && buffer->offset + storage_bytes(buffer) <= shared_bytes_),
              "a shared buffer has no place within the target's limit");
    }
    const bool runs_on =
        stmt.is<Gemm>() && stmt.as<Gemm>()->unit->asynchronous && !stmt.as<Gemm>()->unit->in_tensor_memory;
    require(!runs_on || next.is<Commit>(), "no Commit follows an asynchronous GEMM");
  }

  void after_lower(const Stmt& stmt) const {
    rewrite_elements(alone(stmt), [&](const Element& element) {
      require(element.placed, "an element is not placed");
      require(element.buffer->scope != Scope::Fragment || done_ == Phase::Tasks, "a fragment remains");
      return element;
    });
    const auto* barrier = stmt.as<Barrier>();
    require(!barrier || barrier->span != Barrier::Span::Team || barrier->threads > 0, "a team's barrier has no number");
  }

  std::string_view stage_;
  Phase done_;
  int64_t shared_bytes_;
  Stmt current_;
  int producers_ = 0;
};

}  // namespace

void verify(const Program& program, std::string_view stage, Phase done, int64_t shared_bytes) {
  for (const Launch& launch : program.launches) {
    Verifier(program, launch, stage).check_scope(launch.body);
    ExitRules(stage, done, shared_bytes).check(launch.body, Team::Role::Plain);
  }
}

}  // namespace tegula
