// For the few files that treat every kind of statement alike.
#pragma once

#include "ir/stmt.h"

namespace tegula {

template <class... Nodes, class Action>
void dispatch_among(NodeList<Nodes...> /*nodes*/, const Stmt& stmt, const Action& action) {
  const auto attempt = [&](const auto* node) { return node && (action(*node), true); };
  (void)(attempt(stmt.as<Nodes>()) || ...);
}

/// Calls `action` with the node of a statement that is not null.
template <class Action>
void dispatch(const Stmt& stmt, const Action& action) {
  dispatch_among(StatementNodes(), stmt, action);
}

template <class Value>
concept HasFields = requires(Value value) {
  value.fields();
};

}  // namespace tegula
