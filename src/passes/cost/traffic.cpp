#include "passes/cost/traffic.h"

#include <algorithm>

#include "analysis/address.h"
#include "ir/visit.h"

namespace tegula {
namespace {

constexpr int64_t kBankBytes = 4;

/// The distinct units of `unit` bytes that the accesses fall in.
std::vector<int64_t> units_touched(std::span<const int64_t> addresses, int64_t bytes, int64_t unit) {
  std::vector<int64_t> units;
  for (const int64_t address : addresses) {
    for (int64_t one = floor_divide(address, unit); one * unit < address + bytes; ++one) units.push_back(one);
  }
  std::ranges::sort(units);
  units.erase(std::unique(units.begin(), units.end()), units.end());
  return units;
}

}  // namespace

Sampler::Sampler(const Launch& launch, const Context& context)
    : facts_(context.facts(launch)), sizes_(context.program.symbols.begin(), context.program.symbols.end()) {
  for (const Parameter& parameter : context.program.parameters) {
    if (parameter.scalar) sizes_.push_back(parameter.scalar);
  }
  walk(launch.body, [&](const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) bindings_[let->variable.get()] = let->value;
  });
}

Expr Sampler::typical(const Expr& expr, const Exprs& kept, int64_t multiple) const {
  constexpr int64_t kOddSize = 1025;
  constexpr int64_t kApart = 131;
  constexpr int64_t kLargest = 500;
  constexpr int kLongestChain = 32;  // Of bindings. Each access would otherwise follow one back to the kernel's start.
  int chain = 0;
  std::unordered_map<const ExprNode*, Expr> known;
  const std::function<Expr(const Expr&)> sample = [&](const Expr& node) -> Expr {
    if (node->op == Op::Integer || std::ranges::count(kept, node.get(), &Expr::get) != 0) return node;
    if (is_float(node->type) || node->op == Op::Call) return number(1, node->type);
    if (node->op == Op::Variable) {
      const bool is_size = std::ranges::count(sizes_, node.get(), &Expr::get) != 0;
      if (is_size) return cast(node->type, kOddSize * std::max(facts_.divisor(node), multiple));
      const auto bound = bindings_.find(node.get());
      if (bound == bindings_.end() || chain == kLongestChain) return integer(1, node->type);
      if (!known.contains(node.get())) {
        ++chain;
        known[node.get()] = sample(bound->second);
        --chain;
      }
      return known[node.get()]->size < kLargest ? cast(node->type, known[node.get()]) : integer(1, node->type);
    }
    Exprs operands;
    for (const Expr& operand : node->operands) operands.push_back(sample(operand));
    if (node->op == Op::Load) {
      Expr value = 1;
      for (const Expr& index : operands) value = value + cast(DType::Int32, index) % kOddSize * kApart;
      return cast(node->type, value);
    }
    const bool reads_floats = std::ranges::any_of(operands, [](const Expr& one) { return is_float(one->type); });
    return reads_floats ? integer(1, node->type) : with_operands(node, std::move(operands));
  };
  return sample(expr);
}

Expr Sampler::typical_offset(const Element& element, const Exprs& kept) const {
  // Nothing is known of the sizes of a tensor at an address, but the kernel tests them, and they are mostly round.
  return typical(uncut_offset(element), kept, root(element.buffer)->at_address ? kVectorBytes : 1);
}

int64_t sectors_touched(std::span<const int64_t> addresses, int64_t bytes) {
  return std::ssize(units_touched(addresses, bytes, kSectorBytes));
}

int64_t lines_touched(std::span<const int64_t> addresses, int64_t bytes) {
  return std::ssize(units_touched(addresses, bytes, Placement::kLineBytes));
}

int64_t bank_passes(std::span<const int64_t> addresses, int64_t bytes, int64_t banks) {
  // Wide accesses are served for as many neighbouring lanes at a time as fill all the banks.
  const size_t together = banks * kBankBytes / std::max(bytes, kBankBytes);
  int64_t passes = 0;
  for (size_t first = 0; first < addresses.size(); first += together) {
    std::vector<int64_t> words(banks);
    const auto lanes = addresses.subspan(first, std::min(together, addresses.size() - first));
    for (const int64_t word : units_touched(lanes, bytes, kBankBytes)) ++words[floor_modulo(word, banks)];
    passes += std::ranges::max(words);
  }
  return passes;
}

}  // namespace tegula
