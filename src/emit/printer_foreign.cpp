// The user's own source, and calls into it. That source knows element types by TileLang's names.
#include "emit/printer.h"
#include "ir/foreign_calls.h"
#include "support/source_text.h"

namespace tegula {
namespace {

std::string foreign_type(DType type) {
  switch (type) {
    case DType::Float8E4M3: return "fp8_e4_t";
    case DType::Float8E5M2: return "fp8_e5_t";
    case DType::Float8E4M3Fnuz: return "fp8_e4_fnuz_t";
    case DType::Float8E5M2Fnuz: return "fp8_e5_fnuz_t";
    case DType::Float8E8M0: return "fp8_e8_t";
    case DType::Float16: return "half_t";
    case DType::BFloat16: return "bfloat16_t";
    default: return is_integer(type) ? text("{}_t", name_of(type)) : Printer::type_name(type);
  }
}

/// Whether kernels hold it as bits, where foreign source has a class.
bool is_held_as_bits(DType type) { return is_float(type) && bits_of(type) < 32; }

}  // namespace

void Printer::print_sources(const Program& program, std::string_view prelude) {
  const Stmts calls = foreign_calls(program);
  if (calls.empty()) return;
  for (const Stmt& call : calls) {
    for (const std::string_view word : identifiers_in(call.as<Foreign>()->symbol)) reserve(std::string(word));
  }
  text_ += prelude;
  for (const std::string& source : program.sources) {
    const std::vector<std::string_view> words = identifiers_in(source);
    for (size_t index = 1; index < words.size(); ++index) {
      if (words[index - 1] == "define") reserve(std::string(words[index]));
    }
    text_ += text("\n{}\n", source);
  }
}

std::string Printer::foreign_pointer(const Element& element, const std::string& type) {
  return text("({}*)tg::address({})", type, place(element));
}

void Printer::print_foreign(const Foreign& call) {
  std::vector<std::string> arguments;
  for (const Foreign::Argument& argument : call.arguments) {
    if (argument.start) {
      arguments.push_back(foreign_pointer(*argument.start, foreign_type(argument.start->buffer->type)));
      continue;
    }
    const DType type = argument.value->type;
    const std::string value = print(argument.value);
    arguments.push_back(is_held_as_bits(type) ? text("tg::bit_cast<{}>({})", foreign_type(type), value)
                                              : text("{}({})", foreign_type(type), value));
  }
  const std::string called = text("{}({})", call.symbol, join(arguments));
  if (!call.result) return line(called + ";");
  const DType type = call.result->buffer->type;
  const std::string value = text("{}({})", foreign_type(type), called);
  line(text("{} = {};", lvalue(*call.result),
            is_held_as_bits(type) ? text("tg::bit_cast<{}>({})", type_name(type), value) : value));
}

}  // namespace tegula
