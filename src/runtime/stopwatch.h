#pragma once

#include <chrono>
#include <functional>
#include <vector>

namespace tegula {

/// The seconds of each of `count` calls of `work`, by the host's clock.
inline std::vector<double> time_on_host(int count, const std::function<void()>& work) {
  std::vector<double> seconds(count);
  for (double& taken : seconds) {
    const auto start = std::chrono::steady_clock::now();
    work();
    taken = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  return seconds;
}

}  // namespace tegula
