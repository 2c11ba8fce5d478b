// On request, fails the launch where an index that comes from memory, such as a page number, leaves its tensor.
//
//   copy(Cache[pages[i], 0:64], tile)   =>   assert(0 <= pages[i] < Cache.shape[0]); copy(Cache[pages[i], 0:64], tile)
//
// Other indices are left to their guards, on which every ragged edge relies, and so is all of a region but its corner.
// Runs while the accesses are still those that the user wrote.
#include "analysis/dependence.h"
#include "ir/print.h"
#include "ir/visit.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

/// Collects the checks that come before one statement.
class IndexChecks {
 public:
  IndexChecks(const Stmt& stmt, const Dependence& on_data) : on_data_(on_data), where_(stmt.where()) {
    map_fields(stmt, {.expr =
                          [&](const Expr& expr) {
                            add_loads(expr, boolean(true));
                            return expr;
                          },
                      .element =
                          [&](const Element& element) {
                            add(element.buffer, element.indices, boolean(true));
                            return element;
                          },
                      .region =
                          [&](const Region& region) {
                            add(region.buffer, region.starts, boolean(true));
                            return region;
                          }});
  }

  Stmt all() const { return block(checks_); }

 private:
  void add(const Buffer& buffer, const Exprs& indices, const Expr& reached) {
    for (size_t axis = 0; axis < indices.size() && buffer->scope == Scope::Global; ++axis) {
      if (!on_data_.of(indices[axis])) continue;
      const Expr index = cast(DType::Int64, indices[axis]);
      const Expr inside = both(index >= 0, index < cast(DType::Int64, buffer->shape[axis]));
      checks_.emplace_back(Assert{select(reached, inside, boolean(true)),
                                  text("the index `{}` is outside axis {} of `{}`, whose extent is {}",
                                       to_string(indices[axis]), axis, buffer->name, to_string(buffer->shape[axis]))},
                           where_);
    }
  }

  void add_loads(const Expr& expr, const Expr& reached) {
    if (!expr->reads_memory) return;
    for (size_t index = 0; index < expr->operands.size(); ++index) {
      const Expr guard = guard_of_operand(expr->op, expr->operands[0], index);
      add_loads(expr->operands[index], guard ? both(reached, guard) : reached);
    }
    if (expr->op == Op::Load) add(expr->buffer, expr->operands, reached);
  }

  const Dependence& on_data_;
  SourceLocation where_;
  Stmts checks_;
};

}  // namespace

Launch check_indices(Launch launch, const Context& context) {
  if (!launch.body || !context.program.options.checks_indices) return launch;
  const Dependence on_data(
      launch.body, [](const Expr& node) { return node->op == Op::Load && node->buffer->scope != Scope::Local; });
  launch.body = rewrite(launch.body, [&](const Stmt& stmt) -> Stmt {
    const Stmt checks = stmt.is<Assume>() ? Stmt() : IndexChecks(stmt, on_data).all();
    const auto* loop = stmt.as<While>();
    if (!checks || !loop) return block({checks, stmt});
    const Stmt leave = when(loop->condition, {}, {Jump{}, stmt.where()});
    return {While{boolean(true), block({checks, leave, loop->body})}, stmt.where()};
  });
  return launch;
}

}  // namespace tegula
