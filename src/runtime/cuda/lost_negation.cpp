#include "runtime/cuda/lost_negation.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

namespace tegula::cuda {
namespace {

using Registers = std::set<std::string_view>;

struct Instruction {
  std::string_view result;
  std::vector<std::string_view> operands;
};
using Listing = std::map<std::string_view, std::vector<Instruction>>;

/// The moves, negations, minima and maxima of one kernel, by their names. Those of 64 bits are never joined.
Listing instructions_in(std::string_view kernel) {
  constexpr std::string_view kGaps = " \t,;{}";
  Listing found;
  for (const std::string_view name : {"mov.", "neg.s", "min.s", "max.s"}) {
    for (size_t at = kernel.find(name); at != std::string_view::npos; at = kernel.find(name, at + 1)) {
      const std::string_view line = kernel.substr(at, kernel.find_first_of(";\n", at) - at);
      std::vector<std::string_view> words;
      for (size_t start = 0; start < line.size(); start = line.find_first_not_of(kGaps, start + words.back().size()))
        words.push_back(line.substr(start, line.find_first_of(kGaps, start) - start));
      if (words.size() > 2 && !words[0].ends_with("64"))
        found[name].push_back({words[1], {words.begin() + 2, words.end()}});
    }
  }
  return found;
}

/// The results of those instructions that read any of `registers`.
Registers results_from(const std::vector<Instruction>& instructions, const Registers& registers) {
  Registers results;
  for (const Instruction& one : instructions) {
    if (std::ranges::any_of(one.operands, [&](std::string_view operand) { return registers.contains(operand); }))
      results.insert(one.result);
  }
  return results;
}

Registers with_copies(Registers registers, const std::vector<Instruction>& moves) {
  for (size_t known = 0; known != registers.size();) {
    known = registers.size();
    registers.merge(results_from(moves, registers));
  }
  return registers;
}

bool has_risk(std::string_view kernel) {
  Listing listing = instructions_in(kernel);
  Registers negated;
  for (const Instruction& negation : listing["neg.s"]) negated.insert(negation.result);
  negated = with_copies(negated, listing["mov."]);
  return std::ranges::any_of(std::initializer_list<std::string_view>{"min.s", "max.s"}, [&](std::string_view name) {
    return !results_from(listing[name], with_copies(results_from(listing[name], negated), listing["mov."])).empty();
  });
}

}  // namespace

bool may_lose_negation(std::string_view ptx) {
  if (ptx.find("neg.s") == std::string_view::npos) return false;
  // Each kernel numbers its registers afresh.
  for (size_t start = 0, end = 0; end != std::string_view::npos; start = end + 1) {
    end = ptx.find(".entry ", start);
    if (has_risk(ptx.substr(start, end - start))) return true;
  }
  return false;
}

}  // namespace tegula::cuda
