#include "passes/synchronise/footprint.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>

#include "analysis/evaluate.h"

namespace tegula {
namespace {

Reach reach_of_range(int64_t first, int64_t last, int warp_size) {
  return first == last ? Reach::Thread : first / warp_size == last / warp_size ? Reach::Warp : Reach::Team;
}

}  // namespace

ThreadList narrowed(const ThreadList& threads, const Var& thread, const Expr& condition) {
  if (!uses(condition, thread)) return threads;
  const auto passes = evaluate(condition, {{thread, *threads}}, threads->size());
  if (!passes) {
    if (condition->op != Op::And) return threads;
    return narrowed(narrowed(threads, thread, condition->operands[0]), thread, condition->operands[1]);
  }
  std::vector<int64_t> kept;
  for (size_t index = 0; index < threads->size(); ++index) {
    if ((*passes)[index] != 0) kept.push_back((*threads)[index]);
  }
  return kept.size() == threads->size() ? threads : std::make_shared<const std::vector<int64_t>>(std::move(kept));
}

Footprint::Footprint(ThreadList threads, Var thread, Exprs indices, Facts facts)
    : threads_(std::move(threads)),
      thread_(std::move(thread)),
      indices_(std::move(indices)),
      facts_(std::move(facts)) {}

Expr Footprint::thread_part(const Expr& expr) const {
  return rewrite(expr, [&](const Expr& node) {
    const bool is_other = node->op == Op::Load || (node->op == Op::Variable && node.get() != thread_.get());
    return is_other ? number(0, node->type) : node;
  });
}

int64_t Footprint::stride(size_t axis) const {
  const std::vector<int64_t>& values = digit(axis, 1).values;
  int64_t common = 0;
  for (const int64_t value : values) common = std::gcd(common, value - values.front());
  return common;
}

const Footprint::Digit& Footprint::digit(size_t axis, int64_t stride) const {
  const auto [entry, is_new] = digits_.try_emplace({axis, stride});
  if (!is_new) return entry->second;
  const Expr& index = indices_[axis];
  const Expr quotient = facts_.simplify(index / stride);
  const Expr own = thread_part(quotient);
  if (auto values = evaluate(own, {{thread_, *threads_}}, threads_->size()))
    entry->second = {same(quotient, own) ? 0 : facts_.divisor(quotient - own), std::move(*values)};
  return entry->second;
}

bool Footprint::only_thread_decides() const {
  return std::ranges::all_of(indices_, [&](const Expr& index) { return index && same(index, thread_part(index)); });
}

Reach Footprint::match(const Footprint& other, int warp_size) const {
  // Each thread's digits are mixed into one key. Two that collide can only add a barrier.
  constexpr uint64_t kMixer = 0x9E3779B97F4A7C15;
  const auto mix = [](std::vector<uint64_t>& keys, const Digit& digit, int64_t modulus) {
    keys.resize(digit.values.size());
    for (size_t index = 0; index < keys.size(); ++index) {
      const int64_t value = digit.values[index];
      keys[index] = (keys[index] + (modulus == 0 ? value : (value % modulus + modulus) % modulus)) * kMixer;
    }
  };
  std::vector<uint64_t> keys, other_keys;
  for (size_t axis = 0; axis < std::min(indices_.size(), other.indices_.size()); ++axis) {
    if (!indices_[axis] || !other.indices_[axis]) continue;
    std::set<int64_t> steps{1, stride(axis), other.stride(axis)};
    // A rotation within a small group hides the thread's own digits below that group, but not those above it.
    for (const Expr& index : {indices_[axis], other.indices_[axis]}) {
      walk(index, [&](const Expr& node) {
        if (node->op == Op::FloorModulo && node->operands[1].constant() > 0) steps.insert(node->operands[1]->integer);
      });
    }
    for (const int64_t step : steps) {
      const int64_t modulus = step == 0 ? 1 : std::gcd(digit(axis, step).modulus, other.digit(axis, step).modulus);
      if (modulus == 1) continue;
      mix(keys, digit(axis, step), modulus);
      mix(other_keys, other.digit(axis, step), modulus);
    }
  }
  if (keys.empty()) return reach_between(*this, other, false, warp_size);
  std::unordered_map<uint64_t, Interval> holders;
  for (size_t index = 0; index < keys.size(); ++index) {
    const int64_t thread = (*threads_)[index];
    holders.try_emplace(keys[index], Interval{thread, thread}).first->second.most = thread;
  }
  Reach reach = Reach::Thread;
  for (size_t index = 0; index < other_keys.size() && reach != Reach::Team; ++index) {
    const auto found = holders.find(other_keys[index]);
    if (found == holders.end()) continue;
    const int64_t thread = (*other.threads_)[index];
    const auto [least, most] = found->second;
    reach = std::max(reach, reach_of_range(std::min(least, thread), std::max(most, thread), warp_size));
  }
  return reach;
}

Reach reach_between(const Footprint& a, const Footprint& b, bool one_buffer, int warp_size) {
  if (a.threads_->empty() || b.threads_->empty()) return Reach::Thread;
  if (!one_buffer || a.indices_.empty() || b.indices_.empty()) {
    return reach_of_range(std::min(a.threads_->front(), b.threads_->front()),
                          std::max(a.threads_->back(), b.threads_->back()), warp_size);
  }
  // Unrolled code repeats one access many times.
  const bool repeats =
      a.threads_ == b.threads_ && a.only_thread_decides() && b.only_thread_decides() && same(a.indices_, b.indices_);
  if (!repeats) return a.match(b, warp_size);
  if (!a.own_reach_) a.own_reach_ = a.match(a, warp_size);
  return *a.own_reach_;
}

Footprint covering(const Footprint& a, const Footprint& b) {
  ThreadList threads = a.threads_;
  if (a.threads_ != b.threads_) {
    std::vector<int64_t> all;
    std::ranges::set_union(*a.threads_, *b.threads_, std::back_inserter(all));
    threads = std::make_shared<const std::vector<int64_t>>(std::move(all));
  }
  Exprs indices(std::min(a.indices_.size(), b.indices_.size()));
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    if (a.indices_[axis] && b.indices_[axis] && same(a.indices_[axis], b.indices_[axis]))
      indices[axis] = a.indices_[axis];
  }
  return {threads, a.thread_, indices, Facts()};
}

}  // namespace tegula
