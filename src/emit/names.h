#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace tegula {

/// An identifier close to `wish` that is no keyword, built-in or likely macro of C++, CUDA or Metal.
std::string safe_identifier(std::string_view wish);
/// A string literal that holds exactly the bytes of `content`.
std::string string_literal(std::string_view content);

/// Hands out safe identifiers that differ from all others in scope.
class Names {
 public:
  /// An identifier like `wish`, taken until the current scope is left.
  std::string take(std::string_view wish);
  /// Keeps `take` from ever giving `identifier`.
  void reserve(std::string identifier) { taken_.insert(std::move(identifier)); }
  void enter() { scopes_.emplace_back(); }
  void leave();

 private:
  struct Loan {
    std::string identifier;
    std::string stem;
    int earlier_count;
  };

  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, int> counts_;  ///< For each stem, the next suffix to try.
  std::vector<std::vector<Loan>> scopes_{1};
};

}  // namespace tegula
