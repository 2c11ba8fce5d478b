#include "builder/vectors.h"

#include <map>

#include "builder/copies.h"
#include "builder/scalars.h"
#include "ir/loops.h"

namespace tegula::builder {
namespace {

DType unsigned_type(int bits) { return dtype_named(text("uint{}", bits)).value(); }

Expr part_of(const Expr& whole, DType type, int index) {
  const Expr bits = reinterpret(unsigned_type(bits_of(whole->type)), whole);
  return reinterpret(type, cast(unsigned_type(bits_of(type)), binary(Op::ShiftRight, bits, index * bits_of(type))));
}

Expr whole_of(const Exprs& parts, DType type) {
  const DType own = parts[0]->type;
  // They may have just been taken from one value.
  for (Expr inner = parts[0]; inner->op == Op::Reinterpret || inner->op == Op::Cast;) {
    inner = inner->operands[0];
    bool is_source = bits_of(inner->type) == bits_of(type);
    for (int index = 0; index < std::ssize(parts); ++index)
      is_source = is_source && same(parts[index], part_of(inner, own, index));
    if (is_source) return reinterpret(type, inner);
  }
  Expr bits = integer(0, unsigned_type(bits_of(type)));
  for (int index = 0; index < std::ssize(parts); ++index) {
    const Expr part = cast(bits->type, reinterpret(unsigned_type(bits_of(own)), parts[index]));
    bits = binary(Op::BitOr, bits, binary(Op::ShiftLeft, part, index * bits_of(own)));
  }
  return reinterpret(type, bits);
}

struct LaneOperation {
  size_t operands;
  Op op;
  Function on_pair;
};

const LaneOperation& lane_operation(std::string_view name) {
  static const std::map<std::string_view, LaneOperation> table{{"add", {2, Op::Add, Function::PairAdd}},
                                                               {"sub", {2, Op::Subtract, Function::PairSubtract}},
                                                               {"mul", {2, Op::Multiply, Function::PairMultiply}},
                                                               {"min", {2, Op::Min, Function::PairMin}},
                                                               {"max", {2, Op::Max, Function::PairMax}},
                                                               {"fma", {3, Op::Call, Function::PairFma}},
                                                               {"abs", {1, Op::Call, Function::Abs}}};
  return table.at(name);
}

/// The number of elements of `buffer` that take `bits` bits.
int run_length(const Buffer& buffer, int bits, DType type, const SourceLocation& where) {
  const DType own = declared_type(buffer);
  if (bits % bits_of(own) == 0 && buffer->arrivals.empty() && (own == type || bits_of(own) >= 8))
    return bits / bits_of(own);
  throw Error(where, "`{}` is {}, so it cannot be accessed in pieces of {} bits", buffer->name, name_of(own), bits)
      .hint("take a T.view of it as uint32");
}

bool moves_as_vector(const Buffer& buffer) {
  return (buffer->scope == Scope::Global || buffer->scope == Scope::Shared) && bits_of(declared_type(buffer)) >= 8;
}

/// A loop that `move`s each element of a run, with its distance from the first.
Stmt along_run(Builder& builder, Element first, int count,
               const std::function<Stmt(const Element&, const Expr&)>& move) {
  const SourceLocation& where = builder.where;
  const auto loop_from = [&](const Expr& start, For::Kind kind) -> Stmt {
    const Var member("member");
    first.indices.back() = start + member;
    return {For{member, count, move(first, member), kind, kind == For::Kind::Serial ? For::kUnrollFully : 0}, where};
  };
  const Expr start = first.indices.back();
  if (start.constant() || builder.facts().divisible(start, count)) return loop_from(start, For::Kind::Vectorized);
  const Var aligned("start", start->type);
  return block({{Let{aligned, start}, where},
                when(equal(aligned % count, 0), loop_from(aligned, For::Kind::Vectorized),
                     loop_from(aligned, For::Kind::Serial))});
}

}  // namespace

Exprs regroup_bits(const Exprs& lanes, DType type, const SourceLocation& where) {
  const int own = bits_of(lanes.at(0)->type);
  const int wanted = bits_of(type);
  if (wanted < 8 || own * std::ssize(lanes) % wanted != 0) {
    throw Error(where, "{} values of {} cannot be reinterpreted as {}", lanes.size(), name_of(lanes[0]->type),
                name_of(type));
  }
  Exprs result;
  for (auto lane = lanes.begin(); lane != lanes.end(); lane += std::max(wanted / own, 1)) {
    if (wanted > own) result.push_back(whole_of({lane, lane + wanted / own}, type));
    if (wanted == own) result.push_back(reinterpret(type, *lane));
    for (int index = 0; wanted < own && index < own / wanted; ++index) result.push_back(part_of(*lane, type, index));
  }
  return result;
}

Exprs apply_to_lanes(Builder& builder, std::string_view name, const std::vector<Exprs>& operands) {
  const SourceLocation& where = builder.where;
  const LaneOperation& operation = lane_operation(name);
  const DType type = operands.at(0).at(0)->type;
  const size_t count = operands[0].size();
  const bool in_pairs = is_float(type) && bits_of(type) == 16 && count % 2 == 0;
  Exprs result;
  for (size_t lane = 0; lane < count; lane += in_pairs ? 2 : 1) {
    Exprs values;
    for (const Exprs& operand : operands) {
      values.push_back(in_pairs ? whole_of({operand.at(lane), operand.at(lane + 1)}, DType::UInt32) : operand.at(lane));
    }
    if (in_pairs) {
      constexpr int kWithoutSigns = 0x7fff7fff;
      values.push_back(real(0, type));
      Expr pair =
          operation.operands == 1 ? binary(Op::BitAnd, values[0], kWithoutSigns) : call(operation.on_pair, values);
      if (builder.in_launch()) pair = builder.let("pair", pair);
      result.insert(result.end(), {part_of(pair, type, 0), part_of(pair, type, 1)});
    } else if (operation.operands == 2) {
      result.push_back(apply_binary(operation.op, values[0], values[1], where));
    } else if (operation.operands == 1) {
      result.push_back(apply_function("abs", values, where));
    } else {
      result.push_back(apply_function("ieee_fmaf", {values[0], values[1], values[2], 0}, where));
    }
  }
  return result;
}

Exprs load_run(Builder& builder, const Operand& start, int bits, DType type, const Expr& wanted) {
  builder.launch("a vector load");
  const SourceLocation& where = builder.where;
  const int count = run_length(start.buffer, bits, type, where);
  const Operand from = pinned(builder, start);
  Exprs lanes;
  if (count == 1 || !moves_as_vector(from.buffer)) {
    for (int lane = 0; lane < count; ++lane) {
      const Expr value = read(element_in_run(builder, from, lane, count), where);
      lanes.push_back(select(truth(wanted), value, number(0, value->type)));
    }
    return type == declared_type(from.buffer) ? lanes : regroup_bits(lanes, type, where);
  }
  const Buffer run = allocate(builder, from.name() + "_run", from.buffer->type, Scope::Local, {count});
  const auto fetch = [&](const Element& at, const Expr& lane) { return assign({run, {lane}}, load(at), where); };
  const auto clear = [&](const Expr& lane) { return assign({run, {lane}}, number(0, run->type), where); };
  builder.emit_unseen(when(truth(wanted), along_run(builder, element_in_run(builder, from, 0, count), count, fetch),
                           repeat("member", count, clear, For::kUnrollFully)));
  const Buffer seen = type == run->type ? run : flat_view(run, type, bits / bits_of(type));
  for (int lane = 0; lane < bits / bits_of(type); ++lane) lanes.push_back(builder.let("lane", load({seen, {lane}})));
  return lanes;
}

void store_run(Builder& builder, const Operand& start, const Exprs& lanes, const Expr& wanted) {
  builder.launch("a vector store");
  const SourceLocation& where = builder.where;
  const DType type = lanes.at(0)->type;
  const int count = run_length(start.buffer, static_cast<int>(lanes.size()) * bits_of(type), type, where);
  const Operand to = pinned(builder, start);
  Stmts steps;
  if (count == 1 || !moves_as_vector(to.buffer)) {
    // A lane may read the element that an earlier one sets.
    for (const Expr& value : regroup_bits(lanes, to.buffer->type, where)) {
      const Element at = element_in_run(builder, to, static_cast<int>(steps.size()), count);
      steps.push_back(write(builder, at, builder.snapshot("lane", value)));
    }
    return builder.emit(when(truth(wanted), block(steps)));
  }
  const Buffer run = allocate(builder, to.name() + "_run", to.buffer->type, Scope::Local, {count});
  const Buffer seen = type == run->type ? run : flat_view(run, type, static_cast<int>(lanes.size()));
  for (const Expr& value : lanes) steps.push_back(assign({seen, {static_cast<int>(steps.size())}}, value, where));
  const auto deliver = [&](const Element& at, const Expr& lane) { return assign(at, load({run, {lane}}), where); };
  steps.push_back(along_run(builder, element_in_run(builder, to, 0, count), count, deliver));
  builder.emit(when(truth(wanted), block(steps)));
}

}  // namespace tegula::builder
