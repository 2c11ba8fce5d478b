#include "ir/visit.h"

#include "ir/dispatch.h"

namespace tegula {
namespace {

/// Goes through the fields of a node, changing them for a FieldMap and only showing them to a FieldVisit.
template <class Functions>
struct Fields {
  static constexpr bool kChanges = std::is_same_v<Functions, FieldMap>;
  const Functions& functions;

  template <class Function, class Value>
  static void apply(const Function& function, Value& value) {
    if (!function) return;
    if constexpr (kChanges) {
      value = function(value);
    } else {
      function(value);
    }
  }

  template <class Field>
  void operator()(Field& field) const {
    using Value = std::remove_const_t<Field>;
    if constexpr (std::is_same_v<Value, Stmt>) {
      if (field) apply(functions.stmt, field);
    } else if constexpr (std::is_same_v<Value, Var>) {
      if (field) apply(functions.definition, field);
    } else if constexpr (std::is_same_v<Value, Expr>) {
      if (field) apply(functions.expr, field);
    } else if constexpr (std::is_same_v<Value, Buffer>) {
      if (field) apply(functions.buffer, field);
    } else if constexpr (std::is_same_v<Value, Element>) {
      (*this)(field.buffer);
      (*this)(field.indices);
      if constexpr (kChanges) apply(functions.element, field);
    } else if constexpr (std::is_same_v<Value, Region>) {
      (*this)(field.buffer);
      (*this)(field.starts);
      if constexpr (kChanges) apply(functions.region, field);
    } else if constexpr (std::is_same_v<Value, std::optional<Element>> ||
                         std::is_same_v<Value, std::optional<Region>>) {
      if (field) (*this)(*field);
    } else if constexpr (HasFields<Value>) {
      std::apply([this](auto&... inner) { ((*this)(inner), ...); }, field.fields());
    } else if constexpr (requires { field.capacity(); } && !std::is_same_v<Value, std::string>) {
      for (auto& item : field) (*this)(item);
    }
  }
};

/// Looks replacements up, and makes each view of a replaced buffer once.
class Replacer {
 public:
  explicit Replacer(BufferMap replacements) : replacements_(std::move(replacements)) {}

  Buffer operator()(const Buffer& buffer) {
    if (const auto found = replacements_.find(buffer); found != replacements_.end()) return found->second;
    if (!buffer->base || !replacements_.contains(buffer->base)) return buffer;
    return replacements_[buffer] = changed(buffer, [&](BufferNode& view) {
             view.base = root(replacements_.at(buffer->base));
             view.scope = view.base->scope;
           });
  }

  Stmt operator()(const Stmt& stmt) {
    const auto in_load = [&](const Expr& node) {
      Element element = element_of(node);
      element.buffer = (*this)(element.buffer);
      return element.buffer == node->buffer ? node : load(element);
    };
    return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return (*this)(inner); },
                             .expr = [&](const Expr& expr) { return rewrite_loads(expr, in_load); },
                             .buffer = [&](const Buffer& buffer) { return (*this)(buffer); }});
  }

 private:
  BufferMap replacements_;
};

}  // namespace

Stmt map_fields(const Stmt& stmt, const FieldMap& map) {
  Stmt result;
  if (!stmt) return result;
  dispatch(stmt, [&](auto node) {
    Fields<FieldMap>{map}(node);
    if constexpr (std::is_same_v<decltype(node), Block>) {
      result = block(node.body);
    } else {
      result = {std::move(node), stmt.where()};
    }
  });
  return result;
}

void visit_fields(const Stmt& stmt, const FieldVisit& visit) {
  if (stmt) dispatch(stmt, Fields<FieldVisit>{visit});
}

void walk(const Stmt& stmt, const std::function<void(const Stmt&)>& visit) {
  if (!stmt) return;
  visit(stmt);
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { walk(inner, visit); }});
}

void walk_exprs(const Stmt& stmt, const std::function<void(const Expr&)>& visit) {
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { walk_exprs(inner, visit); },
                      .expr = [&](const Expr& expr) { walk(expr, visit); }});
}

bool any_of(const Stmt& stmt, const std::function<bool(const Stmt&)>& test) {
  bool found = stmt && test(stmt);
  if (!found) visit_fields(stmt, {.stmt = [&](const Stmt& inner) { found = found || any_of(inner, test); }});
  return found;
}

bool uses(const Stmt& stmt, const Expr& variable) {
  bool found = false;
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { found = found || uses(inner, variable); },
                      .expr = [&](const Expr& expr) { found = found || uses(expr, variable); }});
  return found;
}

BufferSet buffers_in(const Stmt& stmt) {
  BufferSet found;
  const auto in_load = [&](const Expr& node) { found.insert(root(node->buffer)); };
  walk(stmt, [&](const Stmt& inner) {
    visit_fields(inner, {.expr = [&](const Expr& expr) { walk_loads(expr, in_load); },
                         .buffer = [&](const Buffer& buffer) { found.insert(root(buffer)); }});
  });
  return found;
}

Stmt rewrite(const Stmt& stmt, const std::function<Stmt(const Stmt&)>& change) {
  const Stmt rebuilt = map_fields(stmt, {.stmt = [&](const Stmt& inner) { return rewrite(inner, change); }});
  // A Block that shrank to one statement is not shown to `change` as that statement a second time.
  return rebuilt && (!stmt.is<Block>() || rebuilt.is<Block>()) ? change(rebuilt) : rebuilt;
}

Stmt rewrite_exprs(const Stmt& stmt, const std::function<Expr(const Expr&)>& change) {
  return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return rewrite_exprs(inner, change); },
                           .expr = [&](const Expr& expr) { return rewrite(expr, change); }});
}

Stmt rewrite_elements(const Stmt& stmt, const std::function<Element(const Element&)>& change) {
  const auto in_load = [&](const Expr& node) { return load(change(element_of(node))); };
  return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return rewrite_elements(inner, change); },
                           .expr = [&](const Expr& expr) { return rewrite_loads(expr, in_load); },
                           .element = change});
}

Stmt substitute(const Stmt& stmt, const Substitution& substitution) {
  return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return substitute(inner, substitution); },
                           .expr = [&](const Expr& expr) { return substitute(expr, substitution); }});
}

Stmt replace_buffers(const Stmt& stmt, const BufferMap& replacements) {
  return replacements.empty() ? stmt : Replacer(replacements)(stmt);
}

Program replace_buffers(Program program, const BufferMap& replacements) {
  Replacer replace(replacements);
  for (Parameter& parameter : program.parameters) {
    if (parameter.tensor) parameter.tensor = replace(parameter.tensor);
  }
  for (Buffer& workspace : program.workspaces) workspace = replace(workspace);
  for (Launch& launch : program.launches) launch.body = replace(launch.body);
  return program;
}

Stmt duplicate(const Stmt& stmt) {
  std::map<const ExprNode*, Var> variables;
  BufferMap buffers;
  const auto define = [&](const Var& old) { return variables[old.get()] = Var(old->name, old->type); };
  const auto rename = [&](const Expr& expr) {
    return rewrite(expr, [&](const Expr& node) -> Expr {
      const auto fresh = node->op == Op::Variable ? variables.find(node.get()) : variables.end();
      return fresh == variables.end() ? node : fresh->second;
    });
  };
  // Statements are rebuilt in order, so each use comes after the newest definition of its variable.
  const std::function<Stmt(const Stmt&)> copy = [&](const Stmt& inner) {
    if (const auto* allocate = inner.as<Allocate>()) {
      buffers.emplace(allocate->buffer, changed(allocate->buffer, [&](BufferNode& node) {
                        for (Expr& extent : node.shape) extent = rename(extent);
                        for (Expr& stride : node.strides) stride = rename(stride);
                      }));
    }
    return map_fields(inner, {.stmt = copy, .expr = rename, .definition = define});
  };
  const Stmt renamed = copy(stmt);
  return replace_buffers(renamed, buffers);
}

}  // namespace tegula
