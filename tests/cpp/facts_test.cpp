// Holds what Facts says of random expressions against their values at random points.
#include "analysis/facts.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "analysis/evaluate.h"
#include "ir/print.h"
#include "seeded.h"

namespace tegula {
namespace {

using Wide = __int128;
using Value = std::optional<Wide>;
using Point = std::map<const ExprNode*, Wide>;

Wide wrapped(Wide value, DType type) {
  const int64_t bits = wrap(static_cast<int64_t>(value), type);
  return type == DType::UInt64 ? Wide{static_cast<uint64_t>(bits)} : Wide{bits};
}

/// The exact result, from the definitions alone. Empty where there is none.
Value apply(Op op, Wide a, Wide b, int bits) {
  if (op >= Op::FloorDivide && op <= Op::TruncModulo && b == 0) return std::nullopt;
  if ((op == Op::ShiftLeft || op == Op::ShiftRight) && (b < 0 || b >= bits)) return std::nullopt;
  switch (op) {
    case Op::Add: return a + b;
    case Op::Subtract: return a - b;
    case Op::Multiply: return static_cast<Wide>(static_cast<unsigned __int128>(a) * b);
    case Op::FloorDivide: return (a - (a % b + b) % b) / b;
    case Op::FloorModulo: return (a % b + b) % b;
    case Op::TruncDivide: return a / b;
    case Op::TruncModulo: return a % b;
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    case Op::Negate: return -a;
    case Op::BitAnd: return a & b;
    case Op::BitOr: return a | b;
    case Op::BitXor: return a ^ b;
    case Op::BitNot: return ~a;
    case Op::ShiftLeft: return a << b;
    case Op::ShiftRight: return a >> b;
    case Op::Equal: return a == b;
    case Op::NotEqual: return a != b;
    case Op::Less: return a < b;
    case Op::LessEqual: return a <= b;
    case Op::Not: return a == 0;
    default: return a;
  }
}

enum class Overflow : uint8_t {
  Undefined,  ///< What Facts may take for granted of Int32 and Int64.
  Wraps,      ///< What the emitted code does.
};

Value value_of(const Expr& expr, const Point& point, Overflow overflow) {
  const Op op = expr->op;
  if (op == Op::Integer) return wrapped(expr->integer, expr->type);
  if (op == Op::Variable) return point.at(expr.get());
  const auto operand = [&](size_t index) { return value_of(expr->operands[index], point, overflow); };
  const Value a = operand(0);
  if (!a) return a;
  if (op == Op::Select) return operand(*a != 0 ? 1 : 2);
  if (op == Op::And || op == Op::Or) return (*a != 0) == (op == Op::Or) ? a : operand(1);
  if (op == Op::Cast && expr->type == DType::Bool) return *a != 0;
  const Value b = expr->operands.size() > 1 ? operand(1) : a;
  const Value exact = b ? apply(op, *a, *b, bits_of(expr->type)) : b;
  if (!exact) return exact;
  const bool always_wraps =
      op == Op::Cast || op == Op::ShiftLeft || (expr->type != DType::Int32 && expr->type != DType::Int64);
  const Wide result = wrapped(*exact, expr->type);
  return result == *exact || always_wraps || overflow == Overflow::Wraps ? Value(result) : std::nullopt;
}

/// Random facts about a few variables, and points at which they all hold.
class World {
 public:
  explicit World(int seed) : random_(seed), points_(kPoints) {
    for (const char* name : {"a", "b", "c", "d"}) add_variable(name);
    for (int64_t count = random_.between(0, 2); count > 0; --count) assume(condition(2));
    if (random_.one_in(2)) bind(expression(any_type(), 2));
  }

  const Facts& facts() const { return facts_; }
  const std::vector<Point>& points() const { return points_; }
  const Exprs& variables() const { return variables_; }
  const std::string& story() const { return story_; }

  Expr sample() { return random_.one_in(4) ? condition(3) : expression(any_type(), 4); }

 private:
  static constexpr int kPoints = 48;

  /// A node as it is given, so that the constructors' folding is under test too.
  static Expr node(Op op, DType type, Exprs operands) {
    return Expr(ExprNode{.op = op, .type = type, .operands = std::move(operands)});
  }

  DType any_type() {
    using enum DType;
    return random_.one_in(5) ? random_.pick({Int8, Int16, UInt8, UInt32, UInt64}) : random_.pick({Int32, Int32, Int64});
  }

  Expr constant(DType type) {
    if (random_.one_in(24))
      return integer(random_.pick<int64_t>({INT32_MAX, INT32_MIN, 1 << 30, INT64_MAX, INT64_MIN}), type);
    const int64_t size = random_.pick({0, 1, 2, 2, 3, 4, 4, 6, 7, 8, 12, 16, 31, 32, 64, 128});
    return integer(random_.one_in(8) ? -size : size, type);
  }

  Expr leaf(DType type) {
    if (random_.one_in(5)) return constant(type);
    return cast(type, random_.pick(variables_));
  }

  Expr expression(DType type, int depth) {
    using enum Op;
    if (depth == 0 || random_.one_in(7)) return leaf(type);
    const Expr left = expression(type, depth - 1);
    const Expr by = constant(type);
    switch (random_.between(0, 11)) {
      case 0:
      case 1:
      case 2: return node(random_.pick({Add, Add, Subtract}), type, {left, expression(type, depth - 1)});
      case 3:
      case 4:
      case 5: return node(random_.pick({Multiply, FloorDivide, FloorModulo}), type, {left, by});
      case 6: return node(random_.pick({ShiftLeft, ShiftRight, BitAnd, TruncDivide, TruncModulo}), type, {left, by});
      case 7: {
        const Op op = random_.pick(
            {Multiply, FloorDivide, FloorModulo, TruncDivide, TruncModulo, Min, Max, Min, Max, BitAnd, BitOr, BitXor});
        return node(op, type, {left, expression(type, depth - 1)});
      }
      case 8: return node(Select, type, {condition(depth - 1), left, expression(type, depth - 1)});
      case 9: return random_.one_in(2) ? node(random_.pick({Negate, BitNot}), type, {left}) : cast(type, condition(1));
      case 10: return cast(type, expression(any_type(), depth - 1));
      default: {
        // Digits of one number, which may or may not be neighbours.
        Expr high = node(FloorDivide, type, {left, by});
        if (random_.one_in(2)) high = node(FloorModulo, type, {high, constant(type)});
        const Expr weight = random_.one_in(3) ? constant(type) : by;
        return node(Add, type, {node(Multiply, type, {high, weight}), node(FloorModulo, type, {left, by})});
      }
    }
  }

  Expr condition(int depth) {
    using enum Op;
    const DType type = any_type();
    if (depth > 0 && random_.one_in(4)) {
      return node(random_.pick({And, Or}), DType::Bool, {condition(depth - 1), condition(depth - 1)});
    }
    if (depth > 0 && random_.one_in(8)) return node(Not, DType::Bool, {condition(depth - 1)});
    if (random_.one_in(6)) {
      return node(Equal, DType::Bool, {node(FloorModulo, type, {leaf(type), constant(type)}), integer(0, type)});
    }
    return node(random_.pick({Less, Less, LessEqual, Equal, NotEqual}), DType::Bool,
                {expression(type, depth), expression(type, std::max(depth - 1, 0))});
  }

  void add_variable(const char* name) {
    const Var variable(name, any_type());
    const bool bounded = !random_.one_in(4);
    const int64_t extent = random_.pick({1, 2, 4, 5, 8, 32, 100});
    if (bounded) facts_ = facts_.within(variable, integer(extent, variable->type));
    story_ += text("{}: {}{}; ", name, name_of(variable->type), bounded ? text(" below {}", extent) : "");
    for (Point& point : points_) {
      const int64_t free = random_.one_in(8) ? random_.between(INT32_MIN, INT32_MAX) : random_.between(-70, 70);
      point[variable.get()] = bounded ? random_.between(0, extent - 1) : wrapped(free, variable->type);
    }
    variables_.push_back(variable);
  }

  void assume(const Expr& condition) {
    facts_ = facts_.assuming(condition);
    story_ += text("assume {}; ", to_string(condition));
    std::erase_if(points_, [&](const Point& point) { return value_of(condition, point, Overflow::Undefined) != 1; });
  }

  void bind(const Expr& value) {
    const Var variable("bound", value->type);
    facts_ = facts_.binding(variable, value);
    story_ += text("bound: {} = {}; ", name_of(value->type), to_string(value));
    std::erase_if(points_, [&](const Point& point) { return !value_of(value, point, Overflow::Undefined); });
    for (Point& point : points_) point[variable.get()] = value_of(value, point, Overflow::Undefined).value_or(0);
    variables_.push_back(variable);
  }

  Seeded random_;
  Facts facts_;
  Exprs variables_;
  std::vector<Point> points_;
  std::string story_;
};

/// What is wrong with the things that the facts say of `expr`; empty if nothing is.
std::string fault_in(const World& world, const Expr& expr, int64_t& points_checked) {
  const Expr simple = world.facts().simplify(expr);
  const Interval range = world.facts().bounds(expr);
  const int64_t divisor = world.facts().divisor(expr);
  if (simple->type != expr->type) return "the type changed";
  for (const Point& point : world.points()) {
    const Value value = value_of(expr, point, Overflow::Undefined);
    if (!value) continue;
    ++points_checked;
    std::string fault;
    if (value_of(simple, point, Overflow::Wraps) != value) fault = "it is not " + to_string(simple);
    if (*value < range.least || (*value > range.most && range.most != INT64_MAX)) {
      fault = text("it is not from {} to {}", range.least, range.most);
    }
    if ((divisor == 0 ? *value : *value % divisor) != 0) fault = text("{} does not divide it", divisor);
    if (fault.empty()) continue;
    for (const Expr& variable : world.variables()) {
      fault += text(", {} = {}", variable->name, static_cast<int64_t>(point.at(variable.get())));
    }
    return text("{} {} is {}: {}", name_of(expr->type), to_string(expr), static_cast<int64_t>(*value), fault);
  }
  return "";
}

TEST(Facts, AgreeWithEvaluation) {
  constexpr int kSamples = 8;
  const int seeds = seed_count(600);
  int64_t points_checked = 0;
  for (int seed = 0; seed < seeds; ++seed) {
    World world(seed);
    for (int sample = 0; sample < kSamples; ++sample) {
      Expr smallest;
      const Expr expr = world.sample();
      if (fault_in(world, expr, points_checked).empty()) continue;
      walk(expr, [&](const Expr& part) {
        if ((!smallest || part->size < smallest->size) && !fault_in(world, part, points_checked).empty())
          smallest = part;
      });
      ADD_FAILURE() << "seed " << seed << ": " << world.story() << fault_in(world, smallest, points_checked);
    }
  }
  EXPECT_GT(points_checked, int64_t{seeds} * kSamples * 10);
}

TEST(Evaluate, AgreesWithTheDefinitions) {
  for (int seed = 0; seed < seed_count(600); ++seed) {
    World world(seed);
    const Expr expr = world.sample();
    std::vector<Column> columns;
    for (const Expr& variable : world.variables()) {
      columns.push_back({variable});
      for (const Point& point : world.points()) {
        columns.back().values.push_back(static_cast<int64_t>(point.at(variable.get())));
      }
    }
    const std::vector<int64_t> values = evaluate(expr, columns, world.points().size()).value_or(std::vector<int64_t>{});
    for (size_t index = 0; index < values.size(); ++index) {
      ASSERT_TRUE(value_of(expr, world.points()[index], Overflow::Wraps) == wrapped(values[index], expr->type))
          << "seed " << seed << ": " << to_string(expr);
    }
  }
}

TEST(Facts, KeepAwayFromTheEndsOfTypes) {
  const Var small("small");
  const Expr wrapped_round = (small - 5) % INT32_MAX;
  const Expr simple = Facts().within(small, 100).simplify(wrapped_round);
  EXPECT_TRUE(value_of(simple, {{small.get(), 50}}, Overflow::Wraps) == 45) << to_string(simple);
  EXPECT_EQ(Facts().bounds(integer(-2, DType::UInt64)).most, INT64_MAX);
}

// A simplifier that changed nothing would pass the tests above.
TEST(Facts, ProveWhatTilingNeeds) {
  const Var size("size");
  const Var tile("tile");
  const Var lane("lane");
  const Facts facts = Facts().assuming(size >= 0).within(tile, size / 64).within(lane, 64);
  const Expr index = tile * 64 + lane;
  EXPECT_TRUE(same(facts.simplify(index / 64), tile));
  EXPECT_TRUE(same(facts.simplify(index % 64), lane));
  EXPECT_TRUE(same(facts.simplify(lane / 8 * 8 + lane % 8), lane));
  EXPECT_TRUE(facts.prove(both(index >= 0, index < size)));
  EXPECT_FALSE(facts.prove(index + 1 < size));
  EXPECT_EQ(facts.divisor(tile * 64 + lane * 24), 8);
  EXPECT_EQ(facts.bounds(lane * 3 - 5).most, 184);
}

}  // namespace
}  // namespace tegula
