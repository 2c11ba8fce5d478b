#include "passes/schedule/last_wave/exchange.h"

#include "ir/loops.h"
#include "target/target.h"

namespace tegula::last_wave {
namespace {

/// What a raised flag holds. Its owner lowers it again, and no other 64 bits in a fresh workspace are likelier to equal
/// it than two hashes are to collide, so flags need no clearing before a launch.
constexpr int64_t kRaised = 0x5be0'9d47'c3a1'68f3;

Buffer workspace(const std::string& name, DType type, const Shape& shape) {
  return changed(make_buffer(name, type, Scope::Global, shape), [&](BufferNode& node) {
    node.alignment = kVectorBytes;
    node.small = volume(shape) <= INT32_MAX;
  });
}

}  // namespace

Exchange::Exchange(const Gemm& gemm, int64_t slots) : sums_(gemm.c), digits_(gemm.unit->c.slot) {
  const MatrixUnit& unit = *gemm.unit;
  digits_.insert(digits_.begin() + (digits_.empty() ? 0 : 1), unit.c.thread.begin(), unit.c.thread.end());
  if (span_of(digits_) != int64_t{unit.m} * unit.n) digits_.clear();
  const int64_t rows = digits_.empty() ? 1 : unit.m;
  const int64_t columns = digits_.empty() ? 1 : unit.n;
  digits_.push_back({ceil_divide(gemm.n(), columns), 1, columns});
  digits_.push_back({ceil_divide(gemm.m(), rows), 0, rows});
  memory_ = workspace(sums_.buffer->name + "_parts", sums_.buffer->type, {slots, span_of(digits_)});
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

Buffer make_flags(int64_t slots) { return workspace("flags", DType::Int64, {slots}); }

Stmt raise_flag(const Element& flag, const SourceLocation& where) {
  return {Atomic{Atomic::Kind::Store, flag, kRaised, {}, MemoryOrder::Release}, where};
}

Stmt await_and_lower(const Element& flag, const SourceLocation& where) {
  const Var seen("seen", DType::Int64);
  const Stmt poll = block({{Atomic{Atomic::Kind::Load, flag, {}, seen, MemoryOrder::Acquire}, where},
                           when(equal(seen, kRaised), {Jump{}, where})});
  return block(
      {{While{boolean(true), poll}, where}, {Atomic{Atomic::Kind::Store, flag, integer(0, DType::Int64)}, where}});
}

}  // namespace tegula::last_wave
