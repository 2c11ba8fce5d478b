#include "runtime/simulator/ordering.h"

namespace tegula::simulator {

static void merge(Clocks& into, const Clocks& from) {
  if (into.size() < from.size()) into.resize(from.size());
  uint32_t* time = into.data();
  for (const uint32_t *other = from.data(), *end = other + from.size(); other != end; ++other, ++time) {
    if (*other > *time) *time = *other;
  }
}

bool Observer::knows(const Stamp& stamp) const {
  if (stamp.role != kBarrier && stamp.agent == agent(stamp.role) && stamp.time <= own[stamp.role]) return true;
  const Clocks* clocks = seen.get();
  const size_t index = slot(stamp.role, stamp.agent);
  return clocks != nullptr && index < clocks->size() && stamp.time <= (*clocks)[index];
}

void Observer::fence_proxy() {
  own[kFencedPlain] = own[kPlain]++;
  own[kFencedLoads] = own[kLoads];
}

void Gathering::add(Observer& arriving) {
  if (arriving.seen && arriving.seen != last_added_) {
    merge(clocks_, *arriving.seen);
    last_added_ = arriving.seen;
  }
  for (int index = 0; index < kBarrier; index++) {
    const auto role = static_cast<Role>(index);
    if (arriving.own[role] != 0) add(arriving.slot(role, arriving.agent(role)), arriving.own[role]);
  }
  arriving.own[kPlain]++;
}

void Gathering::add(size_t slot, uint32_t time) {
  if (slot >= clocks_.size()) clocks_.resize(slot + 1);
  uint32_t& known = clocks_[slot];
  if (time > known) known = time;
}

void Gathering::publish() {
  published_ = std::make_shared<const Clocks>(clocks_);
  last_pupil_ = nullptr;
  last_lesson_ = published_;
}

void Gathering::teach(Observer& waiting) {
  if (!published_ || waiting.seen == last_lesson_) return;
  if (waiting.seen != last_pupil_) {
    Clocks merged = *published_;
    if (waiting.seen) merge(merged, *waiting.seen);
    last_pupil_ = waiting.seen;
    last_lesson_ = std::make_shared<const Clocks>(std::move(merged));
  }
  waiting.seen = last_lesson_;
}

void Gathering::clear() {
  clocks_.clear();
  last_added_ = nullptr;
}

}  // namespace tegula::simulator
