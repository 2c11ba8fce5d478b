#pragma once

#include <functional>
#include <unordered_set>

#include "ir/program.h"

namespace tegula {

/// Which values in a piece of a program depend on some sources, through bindings, variables and control flow.
/// The results of atomics and shuffles always do, as does whatever a Parallel assigns.
class Dependence {
 public:
  /// `is_source` is asked about each variable and each load.
  Dependence(const Stmt& body, std::function<bool(const Expr&)> is_source);
  static Dependence on_variables(const Stmt& body, std::vector<Var> sources);
  /// What depends on any load.
  static Dependence on_data(const Stmt& body);
  /// What may differ between the threads of a team. Control flow around a tile operation is the same for all of them,
  /// since the language demands that. The statements whose ids are `ignored` count as absent.
  static Dependence on_thread(const Launch& launch, std::unordered_set<const void*> ignored = {});
  /// The values that may differ within a warp. It cannot be asked about statements.
  static Dependence on_lane(const Launch& launch, int warp_size);

  bool of(const Expr& expr) const;
  bool of(const Buffer& local) const { return marked_.contains(root(local).get()); }
  /// Whether any expression in `stmt`, or in a statement inside it, depends on the sources.
  bool within(const Stmt& stmt) const;
  /// Whether the sources decide if, or how often, the statements inside this If, For or While run.
  bool steers(const Stmt& stmt) const { return marked_.contains(stmt.id()); }

 private:
  Dependence(const Stmt& body, std::function<bool(const Expr&)> is_source, bool trusts_collectives,
             std::unordered_set<const void*> ignored);
  struct Control;
  void visit(const Stmt& stmt, Control control);

  std::function<bool(const Expr&)> is_source_;
  bool trusts_collectives_;
  std::unordered_set<const void*> ignored_;
  std::unordered_set<const void*> marked_;  ///< Variables, Local buffers and statements.
};

}  // namespace tegula
