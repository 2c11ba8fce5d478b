#pragma once

#include <functional>
#include <vector>

namespace tegula::cuda {

class Card;

/// Calls `run` `count` times, and gives the seconds that the work which each call puts in `stream` takes on the device.
/// Each starts with a cold L2 cache. Waits for them all.
std::vector<double> time_runs(Card& gpu, void* stream, int count, const std::function<void()>& run);

}  // namespace tegula::cuda
