#include "runtime/thread_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <thread>
#include <vector>

namespace tegula {
namespace {

bool covers_each_index_once(int64_t count) {
  std::vector<std::atomic<int>> visits(count);
  parallel_for(count, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) ++visits[index];
  });
  return std::ranges::all_of(visits, [](const std::atomic<int>& times) { return times == 1; });
}

TEST(ThreadPool, CoversEachIndexOnceForManyCallersAtOnce) {
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers) {
    caller = std::thread([] {
      for (int64_t count = 0; count < 300; ++count) EXPECT_TRUE(covers_each_index_once(count));
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST(ThreadPool, PassesOnAnExceptionAndStillWorks) {
  const auto fail_at_the_end = [](int64_t /*first*/, int64_t last) {
    if (last == 100) throw std::runtime_error("the last range");
  };
  EXPECT_THROW(parallel_for(100, fail_at_the_end), std::runtime_error);
  EXPECT_TRUE(covers_each_index_once(100));
}

}  // namespace
}  // namespace tegula
