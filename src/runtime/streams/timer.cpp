#include <deque>

#include "runtime/streams/stream_gpu.h"

namespace tegula::streams {
namespace {

constexpr std::string_view kCaller = "do_bench";
/// Several times any L2 cache, and as large as the last cache of AMD's largest GPUs. Writing it takes the device longer
/// than a launch takes the host, so the device does not wait for the host between a run's two events.
constexpr size_t kFlushBytes = size_t{256} << 20;

/// The moment at which a stream gets to this point.
class Event {
 public:
  explicit Event(const StreamGpu& gpu) : gpu_(gpu) {
    gpu.check(gpu.api.create_event(&event_, 0), kCaller, "making an event");
  }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { gpu_.failed(gpu_.api.destroy_event(event_)); }

  void record(Handle stream) const { gpu_.check(gpu_.api.record_event(event_, stream), kCaller, "recording an event"); }

  double seconds_since(const Event& start) const {
    float milliseconds = 0;
    gpu_.check(gpu_.api.time_between(&milliseconds, start.event_, event_), kCaller, "reading an event");
    return milliseconds * 1e-3;
  }

 private:
  const StreamGpu& gpu_;
  Handle event_ = nullptr;
};

}  // namespace

std::vector<double> StreamGpu::time(void* stream, int count, const std::function<void()>& work) const {
  const Entered entered(*this, kCaller);
  const Memory flush(*this, stream, kFlushBytes, kCaller);
  std::deque<Event> starts;
  std::deque<Event> ends;
  for (int index = 0; index < count; ++index) {
    starts.emplace_back(*this);
    ends.emplace_back(*this);
  }
  for (int index = 0; index < count; ++index) {
    check(api.fill_bytes(flush.address(), 0, kFlushBytes, stream), kCaller, "flushing the L2 cache");
    starts[index].record(stream);
    work();
    ends[index].record(stream);
  }
  check(api.synchronise(stream), kCaller, "the timed work");
  std::vector<double> seconds(count);
  for (int index = 0; index < count; ++index) seconds[index] = ends[index].seconds_since(starts[index]);
  return seconds;
}

}  // namespace tegula::streams
