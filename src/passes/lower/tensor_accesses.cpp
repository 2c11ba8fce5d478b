#include "passes/lower/tensor_accesses.h"

#include "ir/visit.h"
#include "passes/cost/trips.h"

namespace tegula {

static void add_tensor_accesses(const Stmt& stmt, Stmts loops, std::vector<TensorAccess>& found) {
  using Kind = TensorAccess::Kind;
  const auto note = [&](Kind kind, const Element& element, int64_t count) {
    if (element.buffer->scope == Scope::Global) found.push_back({kind, element, count, trips(loops), stmt.where()});
  };
  visit_fields(stmt, {.expr = [&](const Expr& expr) {
                 walk_loads(expr, [&](const Expr& node) { note(Kind::Load, element_of(node), 1); });
               }});
  if (const auto* move = stmt.as<Move>()) {
    note(Kind::Load, move->from, move->count);
    note(move->adds ? Kind::Update : Kind::Store, move->to, move->count);
  }
  if (const auto* bulk = stmt.as<BulkMove>()) note(Kind::Bulk, {bulk->tensor, bulk->corner}, volume(bulk->box));
  if (stmt.is<Store>()) note(Kind::Store, stmt.as<Store>()->to, 1);
  if (stmt.is<Atomic>()) note(Kind::Update, stmt.as<Atomic>()->at, 1);
  if (stmt.is<For, While>()) loops.push_back(stmt);
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { add_tensor_accesses(inner, loops, found); }});
}

std::vector<TensorAccess> tensor_accesses(const Stmt& body) {
  std::vector<TensorAccess> found;
  if (body) add_tensor_accesses(body, {}, found);
  return found;
}

}  // namespace tegula
