#include "ir/verify.h"

#include <algorithm>

#include "ir/loops.h"
#include "ir/print.h"
#include "ir/visit.h"

namespace tegula {
namespace {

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
  void require(bool holds, std::string_view rule) const {
    if (!holds) internal_error(text("after {}: {}, in\n{}", stage_, rule, to_string(current_)), current_.where());
  }

  bool is_visible(const void* thing) const { return std::ranges::find(visible_, thing) != visible_.end(); }

  void define(const void* thing) {
    require(!is_visible(thing), "a name is defined twice");
    visible_.push_back(thing);
  }

  void check(const Buffer& buffer) const {
    const bool implicit = buffer->scope == Scope::Shared || buffer->scope == Scope::Fragment;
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
    } else if (const auto* copy = stmt.as<Copy>()) {
      require(copy->from.squeezed() == copy->to.squeezed(), "the sides of a copy differ in extent");
    } else if (stmt.is<Jump>()) {
      require(in_loop_, "a jump has no loop");
    }
  }

  void check(const Stmt& stmt) {
    current_ = stmt;
    check_rules(stmt);
    visit_fields(stmt, {.expr = [&](const Expr& expr) { walk(expr, [&](const Expr& node) { check(node); }); }});
    if (const auto* allocate = stmt.as<Allocate>()) define(allocate->buffer.get());

    const size_t outer = visible_.size();
    const bool was_in_loop = in_loop_;
    in_loop_ = stmt.is<For, While>() || (in_loop_ && !stmt.is<Parallel, Team>());
    visit_fields(stmt, {.buffer = [&](const Buffer& buffer) { check(buffer); },
                        .definition = [&](const Var& variable) { define(variable.get()); }});
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { check_scope(inner); }});
    in_loop_ = was_in_loop;
    if (stmt.is<For, Parallel>()) visible_.resize(outer);
  }

  std::string_view stage_;
  std::vector<const void*> visible_;
  Stmt current_;
  bool in_loop_ = false;
};

}  // namespace

void verify(const Program& program, std::string_view stage) {
  for (const Launch& launch : program.launches) Verifier(program, launch, stage).check_scope(launch.body);
}

}  // namespace tegula
