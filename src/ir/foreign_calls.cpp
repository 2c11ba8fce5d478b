#include "ir/foreign_calls.h"

#include "ir/visit.h"

namespace tegula {

Stmts foreign_calls(const Program& program) {
  Stmts calls;
  for (const Launch& launch : program.launches) {
    walk(launch.body, [&](const Stmt& stmt) {
      if (stmt.is<Foreign>()) calls.push_back(stmt);
    });
  }
  return calls;
}

Program drop_foreign_calls(Program program, const std::vector<bool>& dropped) {
  size_t next = 0;
  for (Launch& launch : program.launches) {
    launch.body = rewrite_each<Foreign>(
        launch.body, [&](const Foreign&, const Stmt& stmt) { return dropped.at(next++) ? Stmt() : stmt; });
  }
  return program;
}

}  // namespace tegula
