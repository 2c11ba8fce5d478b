#include "passes/schedule/last_wave/exchange.h"

#include "ir/loops.h"
#include "passes/shared/flags.h"
#include "target/target.h"

namespace tegula::last_wave {

Exchange::Exchange(const Gemm& gemm, int64_t slots) : sums_(gemm.c), digits_(gemm.unit->c.slot) {
  const MatrixUnit& unit = *gemm.unit;
  digits_.insert(digits_.begin() + (digits_.empty() ? 0 : 1), unit.c.thread.begin(), unit.c.thread.end());
  if (span_of(digits_) != int64_t{unit.m} * unit.n) digits_.clear();
  const int64_t rows = digits_.empty() ? 1 : unit.m;
  const int64_t columns = digits_.empty() ? 1 : unit.n;
  digits_.push_back({ceil_divide(gemm.n(), columns), 1, columns});
  digits_.push_back({ceil_divide(gemm.m(), rows), 0, rows});
  memory_ = make_workspace(sums_.buffer->name + "_parts", sums_.buffer->type, {slots, span_of(digits_)});
}

Stmt Exchange::store(const Expr& slot, const SourceLocation& where) const {
  return for_each(
      slot, [&](const Element& own, const Element& stored) { return assign(stored, load(own), where); }, where);
}

Stmt Exchange::add(const Expr& slot, const Expr& is_full, const SourceLocation& where) const {
  const auto move = [&](const Element& own, const Element& stored) {
    return assign(own, load(own) + select(is_full, load(stored), number(0, memory_->type)), where);
  };
  return for_each(slot, move, where);
}

Stmt Exchange::for_each(const Expr& slot, const std::function<Stmt(const Element&, const Element&)>& move,
                        const SourceLocation& where) const {
  const auto each = [&](const Exprs& at) {
    Expr offset = 0;
    int64_t weight = 1;
    for (const Digit& digit : digits_) {
      offset = offset + at[digit.axis] / digit.stride % digit.extent * weight;
      weight *= digit.extent;
    }
    return move(sums_.at(at[0], at[1]), {memory_, {slot, offset}});
  };
  return parallel({sums_.extents.end()[-2], sums_.extents.back()}, each, where);
}

}  // namespace tegula::last_wave
