#include "runtime/cuda/timer.h"

#include <deque>

#include "runtime/cuda/card.h"

namespace tegula::cuda {
namespace {

constexpr std::string_view kCaller = "do_bench";
/// Several times any L2 cache. Writing it takes the device longer than a launch takes the host, so the device does not
/// wait for the host between a run's two events.
constexpr size_t kFlushBytes = size_t{256} << 20;

/// The moment at which a stream gets to this point.
class Event {
 public:
  explicit Event(const Card& gpu) : gpu_(gpu) {
    gpu.check(gpu.api.create_event(&event_, 0), kCaller, "making an event");
  }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { gpu_.api.destroy_event(event_); }

  void record(Handle stream) const { gpu_.check(gpu_.api.record_event(event_, stream), kCaller, "recording an event"); }

  double seconds_since(const Event& start) const {
    float milliseconds = 0;
    gpu_.check(gpu_.api.time_between(&milliseconds, start.event_, event_), kCaller, "reading an event");
    return milliseconds * 1e-3;
  }

 private:
  const Card& gpu_;
  Handle event_ = nullptr;
};

}  // namespace

std::vector<double> time_runs(Card& gpu, void* stream, int count, const std::function<void()>& run) {
  const CurrentContext context(gpu, kCaller);
  const DeviceMemory flush(gpu, stream, kFlushBytes, kCaller);
  std::deque<Event> starts;
  std::deque<Event> ends;
  for (int index = 0; index < count; ++index) {
    starts.emplace_back(gpu);
    ends.emplace_back(gpu);
  }
  for (int index = 0; index < count; ++index) {
    gpu.check(gpu.api.fill_bytes(flush.address(), 0, kFlushBytes, stream), kCaller, "flushing the L2 cache");
    starts[index].record(stream);
    run();
    ends[index].record(stream);
  }
  gpu.check(gpu.api.synchronise(stream), kCaller, "the timed work");
  std::vector<double> seconds(count);
  for (int index = 0; index < count; ++index) seconds[index] = ends[index].seconds_since(starts[index]);
  return seconds;
}

}  // namespace tegula::cuda
