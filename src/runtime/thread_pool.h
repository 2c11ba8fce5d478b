#pragma once

#include <cstdint>
#include <functional>

namespace tegula {

/// How many threads `parallel_for` uses at most: TEGULA_THREADS, else the processors that this process may run on.
int worker_count();

/// Calls `work(first, last)` on disjoint ranges that cover [0, count), and returns when all have ended. `last` is
/// exclusive. The first exception, or an interrupt, is thrown here, and ranges not yet started are then dropped.
///
/// The caller works too, helped by a pool that starts at the first need, and again in the child of a fork. Any number
/// of threads may call at once.
void parallel_for(int64_t count, const std::function<void(int64_t first, int64_t last)>& work);

}  // namespace tegula
