#pragma once

#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <random>

namespace tegula {

/// Random choices that are the same on every platform.
class Seeded {
 public:
  explicit Seeded(uint64_t seed) : engine_(seed) {}

  /// From `least` to `most`, inclusive.
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(engine_() % static_cast<uint64_t>(most - least + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class Container>
  auto pick(const Container& choices) {
    return *(std::begin(choices) + between(0, std::ssize(choices) - 1));
  }
  template <class Value>
  Value pick(std::initializer_list<Value> choices) {
    return pick<std::initializer_list<Value>>(choices);
  }

 private:
  std::mt19937_64 engine_;
};

/// How many seeds a property test tries: `usual`, times TEGULA_TEST_EFFORT if that is set.
inline int seed_count(int usual) {
  const char* effort = std::getenv("TEGULA_TEST_EFFORT");  // NOLINT(concurrency-mt-unsafe)
  return effort == nullptr ? usual : usual * static_cast<int>(std::strtol(effort, nullptr, 10));
}

}  // namespace tegula
