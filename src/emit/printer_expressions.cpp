#include <algorithm>
#include <cmath>

#include "emit/printer.h"
#include "support/small_float.h"

namespace tegula {
namespace {

/// The most nodes printed as one piece of text. It keeps within the nesting that compilers accept.
constexpr int64_t kLargestInline = 120;

/// The shortest decimal that reads back as `value`, with a point or an exponent.
template <class Float>
std::string decimal(Float value) {
  const std::string digits = text("{}", value);
  return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

std::string float_literal(double value, DType type) {
  const auto single = static_cast<float>(value);
  if (type == DType::Float32 && std::isfinite(single)) return decimal(single) + "f";
  if (type == DType::Float64 && std::isfinite(value)) return decimal(value);
  const uint32_t bits = std::isnan(value) ? 0x7fc00000 : value < 0 ? 0xff800000 : 0x7f800000;
  const std::string special = text("tg::bit_cast<float>({:#x}u /* {} */)", bits, single);
  return type == DType::Float32 ? special : text("double({})", special);
}

/// Whether C promotes it to int.
bool is_narrow(DType type) { return !is_float(type) && bits_of(type) < 32; }

/// The type in which operations on `type` are done.
DType working_type(DType type) { return small_float(type) ? DType::Float32 : type; }

/// GCC 12 takes such a choice for a minimum or a maximum, and then moves a factor into it although the product wraps.
bool looks_like_extremum(const Expr& choice) {
  const Expr& test = choice->operands[0]->op == Op::Not ? choice->operands[0]->operands[0] : choice->operands[0];
  if (!is_integer(choice->type) || (test->op != Op::Less && test->op != Op::LessEqual)) return false;
  return std::ranges::any_of(test->operands, [&](const Expr& side) {
    return !side.constant() && (same(side, choice->operands[1]) || same(side, choice->operands[2]));
  });
}

}  // namespace

std::string Printer::type_name(DType type) {
  if (bits_of(type) < 8) internal_error("a 4-bit value reached an emitter");
  if (const auto format = small_float(type)) return text("tg::{}", format->name);
  switch (type) {
    case DType::Bool: return "bool";
    case DType::Int32: return "int";
    case DType::Float32: return "float";
    case DType::Float64: return "double";
    default: return text("tg::{}{}", is_signed(type) ? 'i' : 'u', 8 * bytes_of(type));
  }
}

std::string Printer::storage_name(DType type) { return type_name(bits_of(type) < 8 ? DType::UInt8 : type); }

bool Printer::is_large(const Expr& expr) { return expr->size > kLargestInline; }

Printer::Code Printer::code(const Expr& expr) {
  if (!is_large(expr)) return spell(expr);
  if (!parts_.empty()) return {bind_part(expr)};
  // Parts may read memory, so their names are good for this expression only.
  parts_.emplace_back();
  Code result{bind_part(expr)};
  parts_.pop_back();
  return result;
}

std::string Printer::bind_part(const Expr& expr) {
  for (const auto& names : parts_) {
    if (const auto found = names.find(expr.get()); found != names.end()) return found->second;
  }
  const auto must_wait = [](const Expr& operand) { return is_large(operand) && operand->reads_memory; };
  std::string result;
  if (is_lazy(expr->op) && std::any_of(expr->operands.begin() + 1, expr->operands.end(), must_wait)) {
    result = fresh("part");
    assign_lazily(result, expr);
  } else {
    const std::string value = spell(expr).text;
    result = fresh("part");
    line(text("const {} {} = {};", type_name(expr->type), result, value));
  }
  return parts_.back()[expr.get()] = result;
}

void Printer::assign_lazily(const std::string& result, const Expr& expr) {
  const auto assign = [&](const Expr& value) {
    parts_.emplace_back();
    line(text("{} = {};", result, print(value)));
    parts_.pop_back();
  };
  const std::string condition = print(expr->operands[0]);
  line(text("{} {};", type_name(expr->type), result));
  open(text("if ({})", condition));
  assign(expr->op == Op::Or ? boolean(true) : expr->operands[1]);
  close("else");
  assign(expr->op == Op::And ? boolean(false) : expr->operands.back());
  close();
}

Printer::Code Printer::spell(const Expr& expr) {
  const Exprs& operands = expr->operands;
  switch (expr->op) {
    case Op::Integer:
    case Op::Real: return constant(expr);
    case Op::Variable: return {name(expr)};
    case Op::Load: return load_element(element_of(expr));
    case Op::Table: return table_element(expr);
    case Op::Cast: return convert(expr->type, operands[0]->type, code(operands[0]));
    case Op::Reinterpret: return reinterpretation(expr);
    case Op::Equal: return infix(expr, "==", Level::Compare);
    case Op::NotEqual: return infix(expr, "!=", Level::Compare);
    case Op::Less: return infix(expr, "<", Level::Compare);
    case Op::LessEqual: return infix(expr, "<=", Level::Compare);
    case Op::And: return infix(expr, "&&", Level::And);
    case Op::Or: return infix(expr, "||", Level::Or);
    case Op::Not: return {"!" + print(operands[0], Level::Prefix), Level::Prefix};
    case Op::Select: {
      const std::string condition = print(operands[0], Level::Or);
      const std::string then = print(operands[1], Level::Or);
      const std::string choice = text("{} ? {} : {}", condition, then, print(operands[2]));
      return looks_like_extremum(expr) ? Code{text("tg::as_is({})", choice)} : Code{choice, Level::Select};
    }
    case Op::Call: return function_call(expr);
    default:
      return convert(expr->type, is_narrow(expr->type) ? DType::Int32 : working_type(expr->type), arithmetic(expr));
  }
}

Printer::Code Printer::constant(const Expr& expr) {
  const DType type = expr->type;
  const int64_t value = expr->integer;
  const auto literal = [](const std::string& digits) {
    return Code{digits, digits.starts_with('-') ? Level::Prefix : Level::Primary};
  };
  if (const auto format = small_float(type)) {
    return {text("{}({:#x} /* {:g} */)", type_name(type), bits_in(*format, type, expr->real), expr->real)};
  }
  switch (type) {
    case DType::Float32:
    case DType::Float64: return literal(float_literal(expr->real, type));
    case DType::Bool: return {value != 0 ? "true" : "false"};
    // The lowest values have no literal of their own type.
    case DType::Int32: return literal(value == INT32_MIN ? text("({} - 1)", value + 1) : text("{}", value));
    case DType::Int64: return literal(value == INT64_MIN ? text("({}ll - 1)", value + 1) : text("{}ll", value));
    case DType::UInt32: return {text("{}u", value)};
    case DType::UInt64: return {text("{}ull", static_cast<uint64_t>(value))};
    default: return {text("{}({})", type_name(type), value)};
  }
}

Printer::Code Printer::convert(DType to, DType from, Code value) {
  if (to == from) return value;
  if (small_float(from)) return convert(to, DType::Float32, {text("tg::to_float({})", value.text)});
  if (const auto format = small_float(to)) {
    // Going by way of the nearest float would round twice. Only the widest exponents reach a 32-bit integer that a
    // float cannot hold.
    if (bits_of(from) == 64) {
      value = {text("tg::to_odd({})", value.text)};
    } else if (is_integer(from) && bits_of(from) == 32 && format->bias == 127) {
      value = {text("tg::to_odd(double({}))", value.text)};
    } else {
      value = convert(DType::Float32, from, std::move(value));
    }
    return {text("tg::to_{}({})", format->name, value.text)};
  }
  // In parentheses, `int(float(a[i]))` would be the type of a function.
  return {text("({}){}", type_name(to), value.at(Level::Prefix)), Level::Prefix};
}

Printer::Code Printer::reinterpretation(const Expr& expr) {
  const std::string value = print(expr->operands[0]);
  if (expr->type == DType::Bool) return {text("bool({})", value)};
  return {text("tg::bit_cast<{}>({})", type_name(expr->type), value)};
}

/// `expr` in its working type.
Printer::Code Printer::widened(const Expr& expr) { return convert(working_type(expr->type), expr->type, code(expr)); }

Printer::Code Printer::infix(const Expr& expr, std::string_view symbol, Level level) {
  // Comparisons, shifts and bitwise operators get parentheses wherever readers and compilers' warnings expect them.
  const auto tighter = static_cast<Level>(static_cast<int>(level) + 1);
  const bool on_bits = level == Level::Bitwise || level == Level::Shift;
  const Level right = on_bits ? Level::Product : level == Level::Or ? Level::Compare : tighter;
  const bool chains = level == Level::And || level == Level::Sum || level == Level::Product ||
                      (level == Level::Or && expr->operands[0]->op == Op::Or);
  const std::string first = widened(expr->operands[0]).at(chains ? level : right);
  return {text("{} {} {}", first, symbol, widened(expr->operands[1]).at(right)), level};
}

/// In the working type, or in int for a narrow integer.
Printer::Code Printer::arithmetic(const Expr& expr) {
  const Exprs& operands = expr->operands;
  switch (expr->op) {
    case Op::Add: return infix(expr, "+", Level::Sum);
    case Op::Subtract: return infix(expr, "-", Level::Sum);
    case Op::Multiply: return infix(expr, "*", Level::Product);
    case Op::Divide: return infix(expr, "/", Level::Product);
    case Op::BitAnd: return infix(expr, "&", Level::Bitwise);
    case Op::BitOr: return infix(expr, "|", Level::Bitwise);
    case Op::BitXor: return infix(expr, "^", Level::Bitwise);
    case Op::ShiftLeft: return infix(expr, "<<", Level::Shift);
    case Op::ShiftRight: return infix(expr, ">>", Level::Shift);
    case Op::Negate: return {"-" + widened(operands[0]).at(Level::Primary), Level::Prefix};
    case Op::BitNot:
      return {(expr->type == DType::Bool ? "!" : "~") + print(operands[0], Level::Prefix), Level::Prefix};
    case Op::Min:
    case Op::Max: {
      const std::string first = widened(operands[0]).text;
      return {text("tg::{}({}, {})", expr->op == Op::Min ? "min" : "max", first, widened(operands[1]).text)};
    }
    default: return division(expr);
  }
}

Printer::Code Printer::division(const Expr& expr) {
  if (is_float(expr->type)) internal_error("an integer division has float operands", where_);
  const bool quotient = expr->op == Op::FloorDivide || expr->op == Op::TruncDivide;
  const bool floors = expr->op == Op::FloorDivide || expr->op == Op::FloorModulo;
  const int64_t divisor = expr->operands[1].constant().value_or(0);
  if (is_power_of_two(divisor) && (floors || !is_signed(expr->type))) {
    const std::string dividend = print(expr->operands[0], Level::Product);
    if (quotient) return {text("{} >> {}", dividend, std::ilogb(static_cast<double>(divisor))), Level::Shift};
    return {text("{} & {}", dividend, print(integer(divisor - 1, expr->type))), Level::Bitwise};
  }
  const bool truncates = !floors || !is_signed(expr->type);
  if (truncates && divisor > 0) return infix(expr, quotient ? "/" : "%", Level::Product);
  const std::string dividend = print(expr->operands[0]);
  return {text("tg::{}_{}({}, {})", truncates ? "trunc" : "floor", quotient ? "div" : "mod", dividend,
               print(expr->operands[1]))};
}

Printer::Code Printer::function_call(const Expr& expr) {
  const Function function = expr->function;
  const DType type = expr->operands.empty() ? DType::Bool : expr->operands[0]->type;
  const auto invoke = [&](const std::vector<std::string>& arguments) {
    return Code{text("tg::{}({})", name_of(function), join(arguments))};
  };

  if (function >= Function::PairAdd && function <= Function::PairToFloat8) {
    std::vector<std::string> pairs;
    for (size_t index = 0; index + 1 < expr->operands.size(); ++index) pairs.push_back(print(expr->operands[index]));
    return {text("tg::{}<{}>({})", name_of(function), type_name(expr->operands.back()->type), join(pairs))};
  }
  if (function == Function::PopCount || function == Function::CountLeadingZeros) {
    const int bits = bits_of(type);
    const std::string word = text("tg::u{}({})", std::max(bits, 32), print(expr->operands[0]));
    Code count = invoke({bits < 32 ? text("{} & {}u", word, (1 << bits) - 1) : word});
    if (bits < 32 && function != Function::PopCount) count = {text("{} - {}", count.text, 32 - bits), Level::Sum};
    return {text("{}({})", type_name(expr->type), count.text)};
  }
  if (function == Function::Abs && !is_float(type)) {
    if (!is_signed(type)) return code(expr->operands[0]);
    return convert(type, DType::Int64, {text("tg::magnitude({})", print(expr->operands[0]))});
  }

  DType working = working_type(type);
  if (function >= Function::ExactAdd && function <= Function::ExactSqrt && small_float(type)) {
    if (!expr->operands.back().is(0)) {
      throw UnsupportedError(where_, "{} can only be rounded to nearest", name_of(type)).hint("compute in float32");
    }
    if (function == Function::ExactFma) working = DType::Float64;
  }
  std::vector<std::string> arguments;
  for (const Expr& operand : expr->operands) {
    arguments.push_back(convert(is_float(operand->type) ? working : operand->type, operand->type, code(operand)).text);
  }
  return is_float(expr->type) ? convert(expr->type, working, invoke(arguments)) : invoke(arguments);
}

Printer::Code Printer::table_element(const Expr& expr) {
  constexpr size_t kEntriesInLine = 16;
  const std::vector<int32_t>& table = *expr->table;
  const auto [entry, is_new] = tables_.try_emplace(table, text("tg_table{}", tables_.size()));
  if (is_new) {
    tables_text_ += text("{} int {}[] = {{", table_qualifiers(), entry->second);
    for (size_t index = 0; index < table.size(); ++index) {
      tables_text_ += text("{}{},", index % kEntriesInLine == 0 ? "\n    " : " ", table[index]);
    }
    tables_text_ += "\n};\n\n";
  }
  return {text("{}[{}]", entry->second, print(expr->operands[0]))};
}

}  // namespace tegula
