#pragma once

#include <cstddef>
#include <vector>

namespace tegula::simulator {

/// A suspended flow of control.
struct Context {
  void* state = nullptr;
  /// Its stack, for AddressSanitizer.
  const void* stack = nullptr;
  size_t bytes = 0;
};

/// A context that will call `entry`, which must never return, on the given stack.
Context make_context(void (*entry)(), char* stack, size_t bytes);
/// Suspends the caller into `from` and resumes `to`.
void switch_context(Context& from, Context to);

/// Stacks of one size, which cost memory only as far as they are used.
class Stacks {
 public:
  explicit Stacks(size_t bytes) : bytes_(bytes) {}
  Stacks(const Stacks&) = delete;
  Stacks& operator=(const Stacks&) = delete;
  ~Stacks();

  size_t bytes() const { return bytes_; }
  char* take();
  void give_back(char* stack) { free_.push_back(stack); }

 private:
  static constexpr size_t kStacksInSlab = 64;

  size_t bytes_;
  std::vector<char*> slabs_;
  std::vector<char*> free_;
};

}  // namespace tegula::simulator
