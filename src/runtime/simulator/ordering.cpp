#include "runtime/simulator/ordering.h"

#include <array>

namespace tegula::simulator {

static void merge(Clocks& into, const Clocks& from) {
  if (into.size() < from.size()) into.resize(from.size());
  uint32_t* time = into.data();
  for (const uint32_t *other = from.data(), *end = other + from.size(); other != end; ++other, ++time) {
    if (*other > *time) *time = *other;
  }
}

struct NewsNode {
  Snapshot clocks;
  std::array<News, 2> below;
};

static News news_of(int block, Snapshot clocks) {
  NewsNode node;
  if (block == 0) {
    node.clocks = std::move(clocks);
  } else {
    node.below[(block - 1) % 2] = news_of((block - 1) / 2, std::move(clocks));
  }
  return std::make_shared<const NewsNode>(std::move(node));
}

static const Clocks* clocks_in(const News& news, int block) {
  const NewsNode* node = news.get();
  for (; node != nullptr && block != 0; block = (block - 1) / 2) node = node->below[(block - 1) % 2].get();
  return node != nullptr ? node->clocks.get() : nullptr;
}

// These two return an argument that has it all, so that later merges find the two equal at a glance.
static Snapshot merged(const Snapshot& a, const Snapshot& b) {
  if (!a || !b || a == b) return b ? b : a;
  Clocks both = *a;
  merge(both, *b);
  return both == *b ? b : both == *a ? a : std::make_shared<const Clocks>(std::move(both));
}

static News merged(const News& a, const News& b) {
  if (!a || !b || a == b) return b ? b : a;
  NewsNode both{merged(a->clocks, b->clocks), {merged(a->below[0], b->below[0]), merged(a->below[1], b->below[1])}};
  const auto equals = [&](const News& one) { return both.clocks == one->clocks && both.below == one->below; };
  return equals(b) ? b : equals(a) ? a : std::make_shared<const NewsNode>(std::move(both));
}

bool Observer::knows(int of_block, const Stamp& stamp) const {
  const size_t index = slot(stamp.role, stamp.agent);
  const auto has = [&](const Clocks* clocks) {
    return clocks != nullptr && index < clocks->size() && stamp.time <= (*clocks)[index];
  };
  if (of_block == block) {
    if (stamp.role != kBarrier && stamp.agent == agent(stamp.role) && stamp.time <= own[stamp.role]) return true;
    if (has(seen.get())) return true;
  }
  return stamp.time == 0 || has(clocks_in(heard, of_block));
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
  if (arriving.heard) heard_ = merged(heard_, arriving.heard);
  arriving.own[kPlain]++;
}

void Gathering::add(size_t slot, uint32_t time) {
  if (slot >= clocks_.size()) clocks_.resize(slot + 1);
  uint32_t& known = clocks_[slot];
  if (time > known) known = time;
}

void Gathering::publish() {
  published_ = std::make_shared<const Clocks>(clocks_);
  published_news_ = heard_;
  last_pupil_ = nullptr;
  last_lesson_ = published_;
}

void Gathering::teach(Observer& waiting) {
  if (published_news_) waiting.heard = merged(waiting.heard, published_news_);
  if (!published_ || waiting.seen == last_lesson_) return;
  if (waiting.seen != last_pupil_) {
    Clocks merged = *published_;
    if (waiting.seen) merge(merged, *waiting.seen);
    last_pupil_ = waiting.seen;
    last_lesson_ = std::make_shared<const Clocks>(std::move(merged));
  }
  waiting.seen = last_lesson_;
}

void Gathering::teach_member(Observer& waiting) const {
  waiting.seen = published_;
  waiting.heard = published_news_;
}

void Gathering::clear() {
  clocks_.clear();
  last_added_ = nullptr;
  heard_ = nullptr;
}

void Signal::release(Observer& sender) {
  Gathering alone;
  alone.add(sender);
  alone.publish();
  Observer knowledge;
  alone.teach_member(knowledge);
  released_ = merged(merged(released_, knowledge.heard), news_of(sender.block, knowledge.seen));
}

void Signal::acquire(Observer& receiver) const { receiver.heard = merged(receiver.heard, released_); }

}  // namespace tegula::simulator
