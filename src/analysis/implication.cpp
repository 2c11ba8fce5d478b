#include "analysis/implication.h"

#include <map>

namespace tegula {
namespace {

using Outcomes = std::map<Expr, bool, ExprOrder>;

void note_outcome(const Expr& test, bool holds, Outcomes& known) {
  known[test] = holds;
  if (test->op == Op::Not) return note_outcome(test->operands[0], !holds, known);
  if (test->op != (holds ? Op::And : Op::Or)) return;
  for (const Expr& part : test->operands) note_outcome(part, holds, known);
}

Expr with_outcomes(const Expr& test, const Outcomes& known) {
  if (const auto found = known.find(test); found != known.end()) return boolean(found->second);
  if (test->op != Op::Not && test->op != Op::And && test->op != Op::Or) return test;
  Exprs parts;
  for (const Expr& part : test->operands) parts.push_back(with_outcomes(part, known));
  return with_operands(test, parts);
}

}  // namespace

bool implies(const Exprs& tests, const Expr& condition, const Facts& facts) {
  if (condition.constant()) return condition.is(1);
  Outcomes known;
  Facts given = facts;
  for (const Expr& test : tests) {
    note_outcome(test, true, known);
    given = given.assuming(test);
  }
  const Expr rest = with_outcomes(condition, known);
  if (given.prove(rest)) return true;
  if (rest->op != Op::Or) return false;
  return implies({negation(rest->operands[0])}, rest->operands[1], given);
}

}  // namespace tegula
