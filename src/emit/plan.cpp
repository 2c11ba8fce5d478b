#include "emit/plan.h"

#include <algorithm>

#include "analysis/effects.h"
#include "analysis/facts.h"
#include "ir/print.h"
#include "ir/traits.h"
#include "ir/visit.h"

namespace tegula {
namespace {

/// A variable that formulas may use, and the scalar parameter that gives it, if any.
struct Input {
  Expr variable;
  int parameter = -1;
};

/// In the order of Artifact::symbols.
std::vector<Input> inputs_of(const Program& program) {
  std::vector<Input> inputs;
  for (const Var& symbol : program.symbols) inputs.push_back({symbol});
  for (int index = 0; index < program.parameters.size(); ++index) {
    const Var& scalar = program.parameters[index].scalar;
    if (scalar && !is_float(scalar->type)) inputs.push_back({scalar, index});
  }
  return inputs;
}

/// Formulas have few operations, so the others are spelled with them. A Bool is 0 or 1.
class FormulaWriter {
 public:
  using Steps = std::vector<Formula::Step>;
  using Step = Formula::Op;

  FormulaWriter(const Program& program, SourceLocation where) : inputs_(inputs_of(program)), where_(std::move(where)) {}

  Steps write(const Expr& expr) const {
    if (const auto value = expr.constant()) return constant(*value);
    const auto input =
        std::ranges::find_if(inputs_, [&](const Input& one) { return one.variable.get() == expr.get(); });
    if (input != inputs_.end()) return {{Step::Symbol, input - inputs_.begin()}};
    if (is_float(expr->type) || expr->reads_memory || expr->operands.empty()) refuse(expr);

    const Steps a = write(expr->operands.front());
    const Steps b = expr->operands.size() > 1 ? write(expr->operands[1]) : Steps{};
    const int64_t right = expr->operands.back().constant().value_or(-1);
    switch (expr->op) {
      case Op::Cast: return expr->type == DType::Bool ? differs(a, constant(0)) : a;
      case Op::Add: return apply(Step::Add, a, b);
      case Op::Subtract: return apply(Step::Subtract, a, b);
      case Op::Multiply: return apply(Step::Multiply, a, b);
      case Op::FloorDivide: return apply(Step::FloorDivide, a, b);
      case Op::FloorModulo: return apply(Step::FloorModulo, a, b);
      case Op::TruncDivide: return quotient_toward_zero(a, b);
      case Op::TruncModulo: return apply(Step::Subtract, a, apply(Step::Multiply, quotient_toward_zero(a, b), b));
      case Op::Min:
      case Op::And: return apply(Step::Min, a, b);
      case Op::Max:
      case Op::Or: return apply(Step::Max, a, b);
      case Op::Negate: return apply(Step::Subtract, constant(0), a);
      case Op::BitNot: return expr->type == DType::Bool ? inverse(a) : apply(Step::Subtract, constant(-1), a);
      case Op::Not: return inverse(a);
      case Op::Less: return less(a, b);
      case Op::LessEqual: return inverse(less(b, a));
      case Op::NotEqual: return differs(a, b);
      case Op::Equal: return inverse(differs(a, b));
      case Op::Select:
        return apply(Step::Add, apply(Step::Multiply, a, b),
                     apply(Step::Multiply, inverse(a), write(expr->operands[2])));
      case Op::ShiftLeft:
      case Op::ShiftRight:
        if (right < 0 || right > kLongestShift) break;
        return apply(expr->op == Op::ShiftLeft ? Step::Multiply : Step::FloorDivide, a, constant(int64_t{1} << right));
      case Op::BitAnd:
        if (right == INT64_MAX || !is_power_of_two(right + 1)) break;
        return apply(Step::FloorModulo, a, constant(right + 1));
      case Op::Call:
        if (expr->function != Function::Abs) break;
        return magnitude(a);
      default: break;
    }
    refuse(expr);
  }

 private:
  static constexpr int kLongestShift = 62;
  static constexpr size_t kMostSteps = 100'000;

  [[noreturn]] void refuse(const Expr& expr) const {
    throw UnsupportedError(where_, "a size or grid extent depends on `{}`, which cannot be computed before the launch",
                           to_string(expr))
        .hint("use integer arithmetic on sizes and scalar parameters, or pass the value as a parameter");
  }

  static Steps constant(int64_t value) { return {{Step::Constant, value}}; }
  Steps apply(Step op, Steps a, const Steps& b) const {
    if (a.size() + b.size() > kMostSteps) throw Error(where_, "a size or grid extent is too long an expression");
    a.insert(a.end(), b.begin(), b.end());
    a.push_back({op});
    return a;
  }
  Steps inverse(const Steps& a) const { return apply(Step::Subtract, constant(1), a); }
  Steps magnitude(const Steps& a) const { return apply(Step::Max, a, apply(Step::Subtract, constant(0), a)); }
  Steps sign(const Steps& a) const { return apply(Step::Max, apply(Step::Min, a, constant(1)), constant(-1)); }
  Steps less(const Steps& a, const Steps& b) const {
    return apply(Step::Max, sign(apply(Step::Subtract, b, a)), constant(0));
  }
  Steps differs(const Steps& a, const Steps& b) const { return magnitude(sign(apply(Step::Subtract, a, b))); }
  Steps quotient_toward_zero(const Steps& a, const Steps& b) const {
    return apply(Step::Multiply, apply(Step::FloorDivide, magnitude(a), magnitude(b)),
                 apply(Step::Multiply, sign(a), sign(b)));
  }

  std::vector<Input> inputs_;
  SourceLocation where_;
};

Artifact::Parameter plan_tensor(const Buffer& tensor, const Program& program, const Effects& effects) {
  Artifact::Parameter planned{.name = tensor->name,
                              .type = tensor->type,
                              .written = effects.writes.contains(tensor),
                              .may_overlap = tensor->may_overlap};
  for (const Expr& extent : tensor->shape) planned.shape.push_back(formula_of(extent, program, tensor->where));
  for (const Expr& stride : strides_of(tensor)) planned.strides.push_back(formula_of(stride, program, tensor->where));
  return planned;
}

void require_alignment_of_views(const Program& program, Artifact& artifact) {
  const auto note = [&](const Buffer& view) {
    // A view that a pass made relies only on what this variant assumes.
    if (!view->base || bytes_of(view->type) <= std::max(bytes_of(view->base->type), view->alignment)) return;
    const auto parameter = std::ranges::find(program.parameters, root(view), &Parameter::tensor);
    if (parameter == program.parameters.end()) return;
    int& alignment = artifact.parameters[parameter - program.parameters.begin()].alignment;
    alignment = std::max(alignment, bytes_of(view->type));
  };
  for (const Launch& launch : program.launches) {
    walk(launch.body, [&](const Stmt& stmt) {
      for (const Access& access : own_accesses(stmt)) note(access.buffer);
    });
  }
}

Artifact::Launch plan_launch(const Launch& launch, const Program& program) {
  if (launch.grid.size() != 1) internal_error("a grid with several axes reached an emitter", launch.where);
  const bool meets_other_blocks = any_of(launch.body, [](const Stmt& stmt) {
    const auto* barrier = stmt.as<Barrier>();
    return barrier != nullptr && barrier->span == Barrier::Span::Grid;
  });
  return {.blocks = formula_of(launch.grid.front(), program, launch.where),
          .threads = launch.threads,
          .shared_bytes = launch.shared_bytes,
          .persistent = launch.persistent,
          .cooperative = meets_other_blocks || launch.blocks_wait,
          .starts_early = starts_early(launch),
          .cluster_blocks = launch.cluster.empty() ? 0 : static_cast<int>(volume(launch.cluster))};
}

}  // namespace

Formula formula_of(const Expr& expr, const Program& program, const SourceLocation& where) {
  return {FormulaWriter(program, where ? where : program.where).write(expr)};
}

bool starts_early(const Launch& launch) { return launch.waits_first || any_of(launch.body, waits_for_last_launch); }

void RunningWrites::start(const Launch& launch) {
  if (starts_early(launch)) return;
  anything_ = false;
  tensors_.clear();
}

void RunningWrites::add(const Launch& launch, const Program& program) {
  const Effects effects = effects_of(launch.body);
  for (const Buffer& written : effects.writes) {
    if (written->scope == Scope::Global) tensors_.insert(written);
    anything_ = anything_ || written->at_address;
  }
  // A launch with no blocks is left out, and so holds nothing back.
  anything_ =
      anything_ || !Facts::on_entry(program, {}).prove(launch.grid.front() > 0) || contains<Foreign>(launch.body);
}

std::vector<Parameter> entry_arguments(const Program& program) {
  std::vector<Parameter> arguments = program.parameters;
  for (const Var& symbol : program.symbols) arguments.push_back({.scalar = symbol});
  for (const Buffer& workspace : program.workspaces) arguments.push_back({.tensor = workspace});
  return arguments;
}

Artifact plan_artifact(const Program& program, const Target& target) {
  Artifact artifact{.name = program.name, .target = target.name};
  for (const Input& input : inputs_of(program)) {
    artifact.symbols.push_back({input.variable->name, input.variable->type, input.parameter});
  }

  Effects effects;
  for (const Launch& launch : program.launches) {
    effects.add(effects_of(launch.body));
    artifact.launches.push_back(plan_launch(launch, program));
  }

  for (const Parameter& parameter : program.parameters) {
    if (parameter.tensor && parameter.tensor->alignment >= Artifact::kAssumedAlignment) {
      artifact.assumptions.aligned_parameters.push_back(static_cast<int>(artifact.parameters.size()));
    }
    artifact.parameters.push_back(
        parameter.tensor ? plan_tensor(parameter.tensor, program, effects)
                         : Artifact::Parameter{parameter.scalar->name, parameter.scalar->type, /*is_tensor=*/false});
  }
  if (target.aligns_accesses) require_alignment_of_views(program, artifact);
  for (const Buffer& workspace : program.workspaces) {
    artifact.workspaces.push_back(plan_tensor(workspace, program, effects));
  }
  for (const Assumption& fact : program.assumptions) {
    artifact.assumptions.ranges.push_back({formula_of(fact.value, program), fact.least, fact.most, fact.multiple_of});
  }
  artifact.assumptions.distinct = program.twins == Program::Twins::NotHere;
  return artifact;
}

}  // namespace tegula
