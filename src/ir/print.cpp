#include "ir/print.h"

#include "ir/dispatch.h"
#include "target/target.h"

namespace tegula {
namespace {

std::string listed(const Exprs& exprs) {
  std::vector<std::string> parts;
  for (const Expr& expr : exprs) parts.push_back(to_string(expr));
  return join(parts);
}

std::string nested(const Expr& expr) {
  const bool infix = expr->operands.size() == 2 && std::isalpha(name_of(expr->op).front()) == 0;
  const bool logical = expr->op == Op::And || expr->op == Op::Or;
  return infix || logical ? "(" + to_string(expr) + ")" : to_string(expr);
}

/// A field's text; empty for one that has its neutral value.
template <class Value>
std::string describe(const Value& value) {
  if constexpr (std::is_base_of_v<Expr, Value>) {
    return value ? to_string(value) : "";
  } else if constexpr (std::is_same_v<Value, Element>) {
    return to_string(load(value));
  } else if constexpr (std::is_same_v<Value, Region> || std::is_same_v<Value, Layout>) {
    return to_string(value);
  } else if constexpr (std::is_same_v<Value, Buffer> || std::is_same_v<Value, const MatrixUnit*>) {
    return value ? value->name : "";
  } else if constexpr (std::is_same_v<Value, CopyInstruction>) {
    return std::string(name_of(value));
  } else if constexpr (std::is_same_v<Value, std::string>) {
    return '"' + value + '"';
  } else if constexpr (std::is_enum_v<Value>) {
    return text("{}", static_cast<int>(value));
  } else if constexpr (std::is_arithmetic_v<Value>) {
    return value ? text("{}", value) : "";
  } else if constexpr (std::is_same_v<Value, Foreign::Argument>) {
    return value.start ? "&" + describe(*value.start) : describe(value.value);
  } else if constexpr (HasFields<Value>) {
    return describe(std::get<0>(value.fields()));
  } else if constexpr (requires { value.has_value(); }) {
    return value ? describe(*value) : "";
  } else {
    std::vector<std::string> parts;
    for (const auto& item : value) parts.push_back(describe(item));
    return parts.empty() ? "" : "[" + join(parts) + "]";
  }
}

void print(const Stmt& stmt, const std::string& indent, std::string& out);

/// Collects the text of a node's fields: statements go below its line, the rest on it.
struct Line {
  std::string_view names;
  const std::string& indent;
  std::vector<std::string> parts;
  std::string below;

  std::string_view next_name() {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(std::min(names.size(), name.size() + 2));
    return name;
  }
  void add(const Stmts&) {}
  void add(const Stmt& inner) {
    const std::string_view name = next_name();
    if (inner && !below.empty()) below += text("{}{}:\n", indent, name);
    print(inner, indent + "  ", below);
  }
  template <class Value>
  void add(const Value& value) {
    const std::string_view name = next_name();
    if (const std::string shown = describe(value); !shown.empty()) parts.push_back(text("{}={}", name, shown));
  }
};

void print(const Stmt& stmt, const std::string& indent, std::string& out) {
  if (!stmt) return;
  if (const auto* sequence = stmt.as<Block>()) {
    for (const Stmt& inner : sequence->body) print(inner, indent, out);
  } else if (const auto* store = stmt.as<Store>()) {
    out += text("{}{} = {}\n", indent, describe(store->to), to_string(store->value));
  } else {
    dispatch(stmt, [&](const auto& node) {
      Line line{node.kFieldNames, indent};
      std::apply([&](const auto&... field) { (line.add(field), ...); }, node.fields());
      out += text("{}{}({})  # line {}\n{}", indent, node.kName, join(line.parts), stmt.where().line, line.below);
    });
  }
}

}  // namespace

std::string to_string(const Expr& expr) {
  const Exprs& operands = expr->operands;
  switch (expr->op) {
    case Op::Integer: return expr->type == DType::Bool ? (expr.is(0) ? "False" : "True") : text("{}", expr->integer);
    case Op::Real: return text("{}", expr->real);
    case Op::Variable: return expr->name;
    case Op::Load:
      return text("{}{}[{}]", expr->buffer->name, element_of(expr).placed ? ".data" : "", listed(operands));
    case Op::Cast: return text("{}({})", name_of(expr->type), listed(operands));
    case Op::Call: return text("{}({})", name_of(expr->function), listed(operands));
    case Op::Negate:
    case Op::BitNot: return text("{}{}", name_of(expr->op), nested(operands[0]));
    default:
      if (expr->op == Op::And || expr->op == Op::Or || std::isalpha(name_of(expr->op).front()) == 0) {
        return text("{} {} {}", nested(operands[0]), name_of(expr->op), nested(operands[1]));
      }
      return text("{}({})", name_of(expr->op), listed(operands));
  }
}

std::string to_string(const Region& region) {
  if (region.is_whole()) return region.buffer->name;
  std::vector<std::string> parts;
  for (size_t axis = 0; axis < region.extents.size(); ++axis) {
    const Expr& start = region.starts[axis];
    const int64_t extent = region.extents[axis];
    parts.push_back(to_string(start) + (extent == 1 ? "" : ":" + to_string(start + extent)));
  }
  return text("{}[{}]", region.buffer->name, join(parts));
}

std::string to_string(const Stmt& stmt) {
  std::string out;
  print(stmt, "", out);
  return out;
}

std::string to_string(const Program& program) {
  std::vector<std::string> parameters;
  for (const auto& [tensor, scalar] : program.parameters) {
    parameters.push_back(tensor ? text("{}: {}[{}]", tensor->name, name_of(tensor->type), listed(tensor->shape))
                                : text("{}: {}", scalar->name, name_of(scalar->type)));
  }
  std::string out = text("{}({})\n", program.name, join(parameters));
  for (const Launch& launch : program.launches) {
    out += text("  Launch(blocks={}, grid={}, threads={})\n", describe(launch.blocks), describe(launch.grid),
                launch.threads);
    print(launch.body, "    ", out);
  }
  return out;
}

}  // namespace tegula
