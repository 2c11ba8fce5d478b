// Types, constants and expressions.
#include <algorithm>
#include <bit>
#include <cmath>

#include "emit/spirv/expand.h"
#include "emit/spirv/writer.h"
#include "support/small_float.h"

namespace tegula::spirv {
namespace {

bool is_native_float(DType type) { return type == DType::Float16 || type == DType::Float32 || type == DType::Float64; }

/// One operation's instruction for each kind of operand.
template <class Instruction>
Instruction for_type(DType type, Instruction on_floats, Instruction on_signed, Instruction on_unsigned) {
  return is_float(type) ? on_floats : is_signed(type) ? on_signed : on_unsigned;
}

spv::Op opcode_of(Op op, DType type) {
  switch (op) {
    case Op::Add: return for_type(type, OpFAdd, OpIAdd, OpIAdd);
    case Op::Subtract: return for_type(type, OpFSub, OpISub, OpISub);
    case Op::Multiply: return for_type(type, OpFMul, OpIMul, OpIMul);
    case Op::Divide: return OpFDiv;
    case Op::Negate: return for_type(type, OpFNegate, OpSNegate, OpSNegate);
    case Op::BitAnd: return OpBitwiseAnd;
    case Op::BitOr: return OpBitwiseOr;
    case Op::BitXor: return OpBitwiseXor;
    case Op::BitNot: return OpNot;
    case Op::ShiftLeft: return OpShiftLeftLogical;
    case Op::ShiftRight: return is_signed(type) ? OpShiftRightArithmetic : OpShiftRightLogical;
    case Op::Equal: return for_type(type, OpFOrdEqual, OpIEqual, OpIEqual);
    case Op::NotEqual: return for_type(type, OpFUnordNotEqual, OpINotEqual, OpINotEqual);
    case Op::Less: return for_type(type, OpFOrdLessThan, OpSLessThan, OpULessThan);
    case Op::LessEqual: return for_type(type, OpFOrdLessThanEqual, OpSLessThanEqual, OpULessThanEqual);
    case Op::And: return OpLogicalAnd;
    case Op::Or: return OpLogicalOr;
    case Op::Not: return OpLogicalNot;
    case Op::Select: return OpSelect;
    default: internal_error(text("SPIR-V has no instruction for `{}`", name_of(op)));
  }
}

using Extended = std::pair<GLSLstd450, const char*>;

Extended extended_of(const Expr& expr) {
  if (expr->op == Op::Min) {
    return for_type<Extended>(expr->type, {GLSLstd450NMin, "NMin"}, {GLSLstd450SMin, "SMin"}, {GLSLstd450UMin, "UMin"});
  }
  if (expr->op == Op::Max) {
    return for_type<Extended>(expr->type, {GLSLstd450NMax, "NMax"}, {GLSLstd450SMax, "SMax"}, {GLSLstd450UMax, "UMax"});
  }
  switch (expr->function) {
    case Function::Abs: return {GLSLstd450FAbs, "FAbs"};
    case Function::Floor: return {GLSLstd450Floor, "Floor"};
    case Function::Ceil: return {GLSLstd450Ceil, "Ceil"};
    case Function::Trunc: return {GLSLstd450Trunc, "Trunc"};
    case Function::Round: return {GLSLstd450RoundEven, "RoundEven"};
    case Function::Sqrt:
    case Function::FastSqrt: return {GLSLstd450Sqrt, "Sqrt"};
    case Function::FastRsqrt: return {GLSLstd450InverseSqrt, "InverseSqrt"};
    case Function::FastExp2: return {GLSLstd450Exp2, "Exp2"};
    case Function::FastLog2: return {GLSLstd450Log2, "Log2"};
    case Function::FastSin: return {GLSLstd450Sin, "Sin"};
    case Function::FastCos: return {GLSLstd450Cos, "Cos"};
    case Function::CountLeadingZeros: return {GLSLstd450FindUMsb, "FindUMsb"};
    default: internal_error(text("SPIR-V has no instruction for `{}`", name_of(expr->function)));
  }
}

/// As spirv-as reads it: infinity and NaN have the exponent past the largest.
std::string spell_float(double value, DType type) {
  if (std::isfinite(value) && type != DType::Float16) return text("{}", value);
  if (std::isfinite(value)) return text("{:a}", value);
  const int exponent = type == DType::Float16 ? 16 : type == DType::Float32 ? 128 : 1024;
  return text("{}p+{}", std::isnan(value) ? "0x1.8" : value < 0 ? "-0x1" : "0x1", exponent);
}

/// The bits of a Float16, Float32 or Float64, and the number that they stand for.
std::pair<uint64_t, double> round_to(DType type, double value) {
  if (std::isnan(value)) value = std::abs(value);
  if (type == DType::Float64) return {std::bit_cast<uint64_t>(value), value};
  if (type == DType::Float32) return {std::bit_cast<uint32_t>(static_cast<float>(value)), static_cast<float>(value)};
  if (std::isnan(value)) return {0x7e00, value};
  const SmallFloat format = small_float(type).value();
  const uint32_t code = bits_in(format, type, value);
  const int exponent = static_cast<int>(code >> 10 & 31);
  const double size =
      exponent == 31 ? INFINITY : std::ldexp((code & 1023) + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  return {code, std::copysign(size, value)};
}

}  // namespace

Id Writer::type_of(DType type) {
  if (type == DType::Bool) return out_.intern(OpTypeBool, {});
  const uint32_t bits = 8 * bytes_of(type);
  if (is_native_float(type)) {
    if (bits != 32) out_.require(bits == 16 ? spv::Capability::Float16 : spv::Capability::Float64);
    return out_.intern(OpTypeFloat, {}, {bits});
  }
  if (bits != 32)
    out_.require(bits == 8 ? spv::Capability::Int8 : bits == 16 ? spv::Capability::Int16 : spv::Capability::Int64);
  return out_.intern(OpTypeInt, {}, {bits, 0});
}

Id Writer::type_of(const Unit& unit) {
  return unit.lanes == 1 ? type_of(unit.type) : out_.intern(OpTypeVector, {}, {type_of(unit.type), unit.lanes});
}

Expr Writer::held(Id id, DType type) {
  Var variable("held", type);
  variables_[variable->integer] = id;
  return variable;
}

Id Writer::value(const Expr& expr) {
  if (expr->op == Op::Integer || expr->op == Op::Real) return constant(expr);
  if (expr->op == Op::Variable) {
    const auto found = variables_.find(expr->integer);
    if (found == variables_.end()) internal_error(text("the variable `{}` is not declared", expr->name), where_);
    return found->second;
  }
  if (const auto found = computed_.find(expr.get()); found != computed_.end()) return found->second;
  ++depth_;
  const Id result = compute(expr);
  computed_[expr.get()] = result;
  computed_order_.push_back(expr);
  // The next expression may follow a store, or stand in another block.
  if (--depth_ == 0) {
    for (; !computed_order_.empty(); computed_order_.pop_back()) computed_.erase(computed_order_.back().get());
  }
  return result;
}

Id Writer::constant(const Expr& expr) {
  const DType type = expr->type;
  if (type == DType::Bool) return out_.intern(expr.is(0) ? OpConstantFalse : OpConstantTrue, type_of(type));
  auto bits = static_cast<uint64_t>(wrap(expr->integer, unsigned_of(bits_of(type))));
  std::string spelling;
  if (is_native_float(type)) {
    const auto rounded = round_to(type, expr->real);
    bits = rounded.first;
    spelling = spell_float(rounded.second, type);
  } else if (const auto format = small_float(type)) {
    bits = bits_in(*format, type, expr->real);
  }
  Operand literal(bits, spelling.empty() ? std::to_string(bits) : spelling);
  if (bits_of(type) == 64) literal.words.push_back(bits >> 32);
  return out_.intern(OpConstant, type_of(type), {literal});
}

Id Writer::compute(const Expr& expr) {
  const Exprs& operands = expr->operands;
  if (expr->op == Op::Load) return value(load_element(element_of(expr)));
  if (expr->op == Op::Call && expr->function == Function::Elect) return value(equal(launch_.lane, 0));
  if (expr->op == Op::And && operands[1]->reads_memory) return choose_lazily(operands[0], operands[1], boolean(false));
  if (expr->op == Op::Or && operands[1]->reads_memory) return choose_lazily(operands[0], boolean(true), operands[1]);
  if (expr->op == Op::Select && (operands[1]->reads_memory || operands[2]->reads_memory)) {
    return choose_lazily(operands[0], operands[1], operands[2]);
  }
  const bool subtracts = expr->op == Op::Subtract;
  if ((expr->op == Op::Add || subtracts) && (expr->type == DType::Float32 || expr->type == DType::Float64)) {
    for (const size_t side : {0, 1}) {
      if (operands[side]->op != Op::Multiply) continue;
      Exprs parts{operands[side]->operands[0], operands[side]->operands[1], operands[1 - side]};
      if (subtracts) parts[2 - 2 * side] = negated(parts[2 - 2 * side]);
      return precise(out_.extended(GLSLstd450Fma, "Fma", type_of(expr->type),
                                   {value(parts[0]), value(parts[1]), value(parts[2])}));
    }
  }

  ExprNode node = *expr.get();
  for (Expr& operand : node.operands) operand = held(operand);
  const Expr plain(std::move(node));
  Expr simpler = expand_types(plain);
  if (!simpler && expr->op == Op::Call) simpler = expand_function(plain, where_);
  if (!simpler && !target_.shaders.exact_division) simpler = refine(plain);
  return simpler ? value(simpler) : instruction(plain);
}

Id Writer::choose_lazily(const Expr& condition, const Expr& then, const Expr& otherwise) {
  Operands sources;
  const auto side = [&](const Expr& result) {
    const size_t known = computed_order_.size();
    sources.emplace_back(value(result));
    sources.emplace_back(out_.current_block());
    for (; computed_order_.size() > known; computed_order_.pop_back()) computed_.erase(computed_order_.back().get());
  };
  branch(
      value(condition), [&] { side(then); }, [&] { side(otherwise); });
  return out_.define(OpPhi, type_of(then->type), sources);
}

Id Writer::precise(Id result, bool always) {
  if (always || !program_.options.fast_math) out_.decorate(result, {spv::Decoration::NoContraction});
  return result;
}

Id Writer::instruction(const Expr& expr) {
  const Exprs& operands = expr->operands;
  const Id type = type_of(expr->type);
  switch (expr->op) {
    case Op::Table: return table_entry(expr);
    case Op::Cast: return conversion(expr);
    case Op::Reinterpret:
      return type == type_of(operands[0]->type) ? value(operands[0])
                                                : out_.define(OpBitcast, type, {value(operands[0])});
    case Op::TruncDivide: return quotient(operands[0], operands[1]);
    case Op::Call: return function(expr);
    case Op::Min:
    case Op::Max: {
      const Extended which = extended_of(expr);
      return out_.extended(which.first, which.second, type, {value(operands[0]), value(operands[1])});
    }
    default: break;
  }
  Operands values;
  for (const Expr& operand : operands) values.emplace_back(value(operand));
  const Id result = out_.define(opcode_of(expr->op, operands[0]->type), type, values);
  return is_float(expr->type) && expr->op != Op::Select ? precise(result) : result;
}

Id Writer::conversion(const Expr& expr) {
  const DType to = expr->type;
  const DType from = expr->operands[0]->type;
  Expr source = expr->operands[0];
  if (type_of(to) == type_of(from)) return value(source);
  // NVIDIA's driver drops a round trip through Float16, and its rounding, unless it loses sight of the value.
  if (from == DType::Float16) source = from_bits(from, to_bits(source) ^ cast(DType::UInt16, hidden_zero_));
  const Id given = value(source);
  const spv::Op op = is_float(from) ? for_type(to, OpFConvert, OpConvertFToS, OpConvertFToU)
                     : is_float(to) ? for_type(from, OpNop, OpConvertSToF, OpConvertUToF)
                                    : for_type(from, OpNop, OpSConvert, OpUConvert);
  const Id result = out_.define(op, type_of(to), {given});
  return op == OpFConvert ? precise(result, true) : result;
}

/// By zero it is 0, and the lowest value over -1 wraps.
Id Writer::quotient(const Expr& a, const Expr& b) {
  const auto divide = [&](const Expr& divisor) {
    return out_.define(is_signed(a->type) ? OpSDiv : OpUDiv, type_of(a->type), {value(a), value(divisor)});
  };
  if (b.constant() > 0) return divide(b);
  const Expr by_zero = equal(b, like(b, 0));
  const Expr negates = is_signed(b->type) ? equal(b, like(b, -1)) : boolean(false);
  const Expr ordinary = held(divide(select(either(by_zero, negates), like(b, 1), b)), a->type);
  return value(select(by_zero, like(a, 0), select(negates, negated(a), ordinary)));
}

Id Writer::function(const Expr& expr) {
  const Id type = type_of(expr->type);
  const Id first = value(expr->operands[0]);
  const auto exactly = [&](spv::Op op) {
    return precise(out_.define(op, type, {first, value(expr->operands[1])}), true);
  };
  switch (expr->function) {
    case Function::IsNan: return out_.define(OpIsNan, type, {first});
    case Function::IsInf: return out_.define(OpIsInf, type, {first});
    case Function::PopCount: return out_.define(OpBitCount, type, {first});
    case Function::FastReciprocal: return out_.define(OpFDiv, type, {value(real(1)), first});
    case Function::ExactAdd: return exactly(OpFAdd);
    case Function::ExactSubtract: return exactly(OpFSub);
    case Function::ExactMultiply: return exactly(OpFMul);
    default: break;
  }
  const Extended which = extended_of(expr);
  const Id result = out_.extended(which.first, which.second, type, {first});
  return expr->function == Function::CountLeadingZeros ? out_.define(OpISub, type, {out_.word(31), result}) : result;
}

/// NVIDIA's driver fails past 64 KiB of constants, so a large table has several entries to a word.
Id Writer::table_entry(const Expr& expr) {
  constexpr auto kStorage = spv::StorageClass::Private;
  constexpr size_t kLargestPlain = 1024;
  const std::vector<int32_t>& table = *expr->table;
  const auto [least, most] = std::ranges::minmax(table);
  const uint32_t span = static_cast<uint32_t>(most) - static_cast<uint32_t>(least);
  const int bits = table.size() <= kLargestPlain || span > UINT16_MAX ? 32 : span > UINT8_MAX ? 16 : 8;
  const int in_word = 32 / bits;
  const uint32_t base = bits == 32 ? 0 : least;
  const Id word = out_.word_type();
  Id& variable = tables_[table];
  if (!variable) {
    std::vector<uint32_t> words((table.size() + in_word - 1) / in_word);
    for (size_t at = 0; at < table.size(); ++at) words[at / in_word] |= (table[at] - base) << (at % in_word * bits);
    Operands entries;
    for (const uint32_t entry : words) entries.emplace_back(out_.word(entry));
    const Id type = out_.intern(OpTypeArray, {}, {word, out_.word(words.size())});
    variable = global_variable(kStorage, type, {out_.intern(OpConstantComposite, type, entries)});
  }
  const auto count = [](int64_t number) { return integer(number, DType::UInt32); };
  // A lazy operand that reads no memory is computed even where it is not needed, and its index may then be anything.
  const Expr index =
      held(value(minimum(cast(DType::UInt32, expr->operands[0]), count(std::ssize(table) - 1))), DType::UInt32);
  const Id place = value(index / count(in_word));
  const Id found =
      out_.define(OpLoad, word, {out_.define(OpAccessChain, out_.pointer_type(kStorage, word), {variable, place})});
  if (bits == 32) return found;
  const Expr shifted = binary(Op::ShiftRight, held(found, DType::UInt32), index % count(in_word) * count(bits));
  return value(binary(Op::BitAnd, shifted, count((1 << bits) - 1)) + count(base));
}

}  // namespace tegula::spirv
