#include "analysis/samples.h"

#include <algorithm>
#include <unordered_map>

#include "analysis/evaluate.h"
#include "ir/visit.h"

namespace tegula {
namespace {

constexpr int64_t kMostSampledPoints = 16'384;
constexpr int64_t kFewestSampledValues = 4;
/// For a loop whose extent changes from round to round.
constexpr int64_t kSampledExtent = 32;
/// Sizes are odd and far apart, so that no tile divides one and none divides another.
constexpr int64_t kFirstSampledSize = 100'003;
constexpr int64_t kSampledSizeStep = 21'374;

uint64_t mixed_with(uint64_t digest, int64_t value) {
  digest = (digest ^ static_cast<uint64_t>(value)) * 0x9E3779B97F4A7C15;
  return digest ^ (digest >> 29);
}

/// A trail as a function of its counters alone.
class SampledTrail {
 public:
  SampledTrail(const Trail& trail, Sizes& sizes) : sizes_(sizes), owners_(trail.owners.size()) {
    std::vector<Runner> counters = trail.owners;
    counters.insert(counters.end(), trail.inner.begin(), trail.inner.end());
    for (const Runner& counter : counters) variables_.push_back(counter.variable);
    for (const Expr& coordinate : trail.coordinates) coordinates_.push_back(sampled(coordinate));
    Exprs tests = trail.tests;
    for (const Runner& counter : counters) {
      const int64_t extent = sampled(counter.extent).constant().value_or(0);
      extents_.push_back(extent > 0 ? extent : kSampledExtent);
      if (varies(counter.extent)) tests.push_back(counter.variable < counter.extent);
    }
    for (const Expr& test : tests) {
      if (varies(test) && !test->reads_memory) tests_.push_back({sampled(test), has_size(test)});
    }
  }

  size_t counters() const { return variables_.size(); }

  /// How many values of each counter to try, within `budget` points. The `favoured` one is cut short last.
  Shape counts(size_t favoured, int64_t budget) const {
    Shape counts;
    for (size_t which = 0; which < counters(); ++which) {
      const auto names_it = [&](const Expr& expr) { return uses(expr, variables_[which]); };
      const bool matters =
          std::ranges::any_of(coordinates_, names_it) || std::ranges::any_of(tests_, names_it, &Test::condition);
      counts.push_back(std::min(extents_[which], matters ? budget : 2));
    }
    const auto points = [&] {
      double product = 1;
      for (const int64_t count : counts) product *= static_cast<double>(count);
      return product;
    };
    while (points() > static_cast<double>(budget)) {
      Shape others = counts;
      if (favoured < others.size()) others[favoured] = std::min(others[favoured], kFewestSampledValues);
      const Shape& ranked = std::ranges::max(others) > kFewestSampledValues ? others : counts;
      int64_t& longest = counts[std::ranges::max_element(ranked) - ranked.begin()];
      longest = longest > kFewestSampledValues ? std::max(longest / 2, kFewestSampledValues) : longest / 2;
    }
    return counts;
  }

  /// Notes the round that reaches each place, and says whether another had reached one. Both are kept as digests.
  bool lands_on_another(const Shape& counts, std::unordered_map<uint64_t, uint64_t>& rounds) const {
    const auto points = static_cast<size_t>(volume(counts));
    std::vector<Column> columns = all_points(variables_, counts);
    std::vector<uint64_t> places(points, 1), owners(points, 1);
    for (size_t which = 0; which < counters(); ++which) {
      for (size_t point = 0; point < points; ++point) {
        int64_t& value = columns[which].values[point];
        if (2 * value >= counts[which]) value += extents_[which] - counts[which];
        if (which < owners_) owners[point] = mixed_with(owners[point], value);
      }
    }
    for (const Expr& coordinate : coordinates_) {
      const auto values = evaluate(coordinate, columns, points);
      if (!values) return false;
      for (size_t point = 0; point < points; ++point) places[point] = mixed_with(places[point], (*values)[point]);
    }
    std::vector<bool> runs(points, true);
    for (const Test& test : tests_) {
      const auto values = evaluate(test.condition, columns, points);
      // A large value for a block's index fails a bounds test everywhere, which says nothing of the real ones.
      if (!values || (test.has_size && std::ranges::count(*values, 0) == std::ssize(*values))) continue;
      for (size_t point = 0; point < points; ++point) runs[point] = runs[point] && (*values)[point] != 0;
    }
    for (size_t point = 0; point < points; ++point) {
      if (runs[point] && rounds.try_emplace(places[point], owners[point]).first->second != owners[point]) return true;
    }
    return false;
  }

 private:
  struct Test {
    Expr condition;
    bool has_size = false;  ///< Some value in it was made up.
  };

  bool varies(const Expr& expr) const {
    return std::ranges::any_of(variables_, [&](const Expr& variable) { return uses(expr, variable); });
  }

  bool has_size(const Expr& expr) const {
    bool has = false;
    walk(expr, [&](const Expr& part) { has = has || (is_unknown(part) && !varies(part)); });
    return has;
  }

  Expr sampled(const Expr& expr) {
    if (!is_unknown(expr)) {
      Exprs operands;
      for (const Expr& operand : expr->operands) operands.push_back(sampled(operand));
      return operands.empty() ? expr : with_operands(expr, std::move(operands));
    }
    if (!varies(expr)) {
      const int64_t size = kFirstSampledSize + kSampledSizeStep * std::ssize(sizes_);
      return cast(expr->type, sizes_.try_emplace(expr, size).first->second);
    }
    if (expr->op == Op::Variable) return expr;
    Expr sum = 0;
    for (const Expr& variable : variables_) {
      if (uses(expr, variable)) sum = sum + cast(DType::Int32, variable);
    }
    return cast(expr->type, sum / 2 % 2);
  }

  Sizes& sizes_;
  size_t owners_;
  Exprs variables_;
  Shape extents_;
  Exprs coordinates_;
  std::vector<Test> tests_;
};

}  // namespace

bool is_unknown(const Expr& expr) {
  return expr->op == Op::Variable || expr->op == Op::Load || expr->op == Op::Call ||
         std::ranges::any_of(expr->operands, [](const Expr& operand) { return is_float(operand->type); });
}

bool is_gathered_by(const Expr& expr, const Expr& counter) {
  if (is_unknown(expr)) return expr->op != Op::Variable && uses(expr, counter);
  return std::ranges::any_of(expr->operands, [&](const Expr& operand) { return is_gathered_by(operand, counter); });
}

bool rounds_meet(const std::vector<Trail>& trails, Sizes sizes) {
  std::vector<SampledTrail> samples;
  samples.reserve(trails.size());
  size_t counters = 0;
  for (const Trail& trail : trails) counters = std::max(counters, samples.emplace_back(trail, sizes).counters());
  std::vector<std::vector<Shape>> tried;
  for (size_t favoured = 0; favoured < counters; ++favoured) {
    std::vector<Shape> counts(samples.size());
    for (size_t which = 0; which < samples.size(); ++which)
      counts[which] = samples[which].counts(favoured, std::max(kMostSampledPoints / std::ssize(samples), int64_t{16}));
    if (std::ranges::count(tried, counts) != 0) continue;
    std::unordered_map<uint64_t, uint64_t> rounds;
    for (size_t which = 0; which < samples.size(); ++which) {
      if (samples[which].lands_on_another(counts[which], rounds)) return true;
    }
    tried.push_back(std::move(counts));
  }
  return false;
}

}  // namespace tegula
