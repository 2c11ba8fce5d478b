// Happens-before among threads, by vector clocks. Each block has clocks of its own.
//
// Asynchronous work needs no rule of its own. Each queue and each phase barrier has a clock, an access is stamped with
// the group or phase that it belongs to, and only the wait for that group or phase teaches a thread the time.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace tegula::simulator {

/// What a clock counts. The Fenced ones say how far a thread's Plain and Loads had got at its last proxy fence.
enum Role : uint8_t { kPlain, kFencedPlain, kLoads, kFencedLoads, kStores, kMatrix, kBarrier };

struct Stamp {
  Role role;
  /// A thread of the block; for kMatrix the first of a warpgroup; for kBarrier the barrier's number.
  int agent;
  uint32_t time;  ///< Every thread knows the time 0.

  bool operator==(const Stamp&) const = default;
};

/// A time for each role and agent; those past the end are 0. Threads that know the same share one.
using Clocks = std::vector<uint32_t>;
using Snapshot = std::shared_ptr<const Clocks>;

/// The clocks of any number of blocks, as an immutable tree on the bits of their indices; null if there are none. What
/// passes along a chain of blocks shares all but one path with what came before, so each step is quick.
struct NewsNode;
using News = std::shared_ptr<const NewsNode>;

/// What one thread knows to have happened.
struct Observer {
  int block = 0;
  int thread = 0;
  int group = 0;    ///< The first thread of its warpgroup.
  int threads = 0;  ///< In the block.
  uint32_t own[kBarrier] = {1};
  Snapshot seen;  ///< Through its block's barriers.
  News heard;     ///< Through a Signal.

  int agent(Role role) const { return role == kMatrix ? group : thread; }
  size_t slot(Role role, int agent) const { return static_cast<size_t>(role) * threads + agent; }
  Stamp now() const { return {kPlain, thread, own[kPlain]}; }
  bool knows(int of_block, const Stamp& stamp) const;
  void fence_proxy();
};

/// Collects what arriving threads know, for the threads that wait.
class Gathering {
 public:
  void add(Observer& arriving);
  void add(size_t slot, uint32_t time);
  /// Makes all that was added so far what `teach` passes on.
  void publish();
  void teach(Observer& waiting);
  /// `teach` for a thread that was itself added.
  void teach_member(Observer& waiting) const;
  /// Forgets what was added, for a barrier that other threads may use next.
  void clear();

 private:
  Clocks clocks_;
  Snapshot published_;
  // Neighbouring threads mostly know the same, so the last result of each merge is kept.
  Snapshot last_added_, last_pupil_, last_lesson_;
  News heard_, published_news_;
};

/// Passes what threads know to threads of any block, as an address does between release and acquire atomics.
class Signal {
 public:
  void release(Observer& sender);
  void acquire(Observer& receiver) const;

 private:
  News released_;
};

}  // namespace tegula::simulator
