#include "support/interrupt.h"

#include <atomic>
#include <chrono>

namespace tegula {
namespace {

/// A check may have to wait for a lock, such as Python's.
constexpr std::chrono::milliseconds kInterval(50);

std::atomic<void (*)()> installed = nullptr;

}  // namespace

void set_interrupt_check(void (*check)()) { installed = check; }

void allow_interrupt() {
  thread_local std::chrono::steady_clock::time_point due;
  const auto check = installed.load();
  if (check == nullptr || std::chrono::steady_clock::now() < due) return;
  check();
  due = std::chrono::steady_clock::now() + kInterval;
}

}  // namespace tegula
