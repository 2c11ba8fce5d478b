// The ways in which threads wait for each other and for asynchronous work.
#include <algorithm>
#include <utility>

#include "runtime/simulator/marks.h"
#include "support/integers.h"

namespace tegula::simulator {

// ---- Warps.

namespace {
struct ShuffleRequest {
  unsigned long long value;
  int source;
  unsigned long long result;
  Marks marks;  ///< Of `value`.
  int marked_at;
};
}  // namespace

/// PTX ISA, shfl.sync. A lane whose source is outside its segment keeps its own value.
static int source_lane(Exchange kind, int own, int operand, int width) {
  const int first = own & -width;
  const int last = first + width - 1;
  operand &= std::max(width, kWarpSize) - 1;
  switch (kind) {
    case Exchange::Xor: return (own ^ operand) <= last ? own ^ operand : own;
    case Exchange::Up: return own - operand >= first ? own - operand : own;
    case Exchange::Down: return own + operand <= last ? own + operand : own;
    default: return first + operand % width;
  }
}

unsigned long long shuffle(Exchange kind, unsigned long long value, int lane, int width, int line) {
  Thread& thread = running();
  Machine& machine = machine_of(thread);
  Meeting& warp = wave_of(thread, width);
  if (kind == Exchange::Ballot) use_marks(thread);
  ShuffleRequest request{value, source_lane(kind, thread.index - warp.members.front().index, lane, width), 0,
                         std::exchange(thread.carried, {}), thread.carried_at};
  if (!machine.meet(warp, kShuffle, &request, "the rest of the warp to shuffle", line)) return request.result;
  const Thread* const lanes = warp.members.data();
  const int count = static_cast<int>(warp.members.size());
  const auto request_of = [&](int index) { return static_cast<ShuffleRequest*>(lanes[index].request); };
  unsigned long long votes = 0;
  for (int index = 0; index < count && kind == Exchange::Ballot; index++) votes |= request_of(index)->value << index;
  for (int index = 0; index < count; index++) {
    ShuffleRequest& taker = *request_of(index);
    // The device gives an unspecified value for a lane that the block does not have.
    taker.result = kind == Exchange::Ballot ? votes : taker.source < count ? request_of(taker.source)->value : ~0ULL;
    if (kind == Exchange::Ballot || taker.source >= count) continue;
    carry(warp.members[index], request_of(taker.source)->marks, request_of(taker.source)->marked_at);
  }
  machine.wake(warp.waiting);
  return request.result;
}

bool elect(int line) {
  const Thread& thread = running();
  Machine& machine = machine_of(thread);
  Meeting& warp = warp_of(thread);
  if (machine.meet(warp, kElect, nullptr, "the rest of the warp to elect", line)) {
    machine.wake(warp.waiting);
  }
  return thread.lane() == 0;
}

bool meet_warp(void* request, void** requests, int line) {
  Machine& machine = machine_of(running());
  Meeting& warp = warp_of(running());
  if (warp.members.size() != kWarpSize) throw Error(source_of(line), "a matrix instruction needs a whole warp");
  // Which sums the operands' marks would reach is not known here.
  running().carried.clear();
  if (!machine.meet(warp, kMma, request, "the rest of the warp to multiply", line)) return false;
  for (const Thread& lane : warp.members) *requests++ = lane.request;
  machine.wake(warp.waiting);
  return true;
}

static void sync_members(Meeting& warp, int line) {
  Machine& machine = machine_of(running());
  if (!machine.meet(warp, kSyncWarp, nullptr, "a warp barrier", line)) return;
  if (machine.grid.checked) {
    Gathering gathering;
    for (Thread& lane : warp.members) gathering.add(lane.observer);
    gathering.publish();
    for (Thread& lane : warp.members) gathering.teach_member(lane.observer);
  }
  machine.wake(warp.waiting);
}

void sync_warp(int line) { sync_members(warp_of(running()), line); }
void sync_wave(int line) { sync_members(wave_of(running(), kWideWaveSize), line); }

// A wave comes to a barrier as one, whichever of its lanes are active. So they must all be at the same one.
void reach_barrier(int wave_size, bool orders_tensors, int line) {
  Thread& thread = running();
  Machine& machine = machine_of(thread);
  if (const int write = std::exchange(thread.unordered_write, 0); write != 0 && !orders_tensors) {
    throw Error(source_of(write), "{} writes a tensor, and then comes to a barrier that orders only shared memory",
                describe(thread));
  }
  Meeting& wave = wave_of(thread, wave_size);
  if (machine.meet(wave, kNamedBarrier + kNamedBarriers + line, nullptr, "a block barrier", line))
    machine.wake(wave.waiting);
}

void set_registers(int from, int to, int line) {
  Thread& thread = running();
  Block& block = *thread.block;
  Machine& machine = machine_of(thread);
  Meeting& group = group_of(thread).meeting;
  if (to % 8 != 0 || to < 24 || to > 256 || group.members.size() != kGroupSize) {
    throw Error(source_of(line), "{} threads cannot change to {} registers each", group.members.size(), to)
        .hint("whole warpgroups trade registers, to a multiple of 8 from 24 to 256");
  }
  if (thread.registers != 0 && thread.registers != from) {
    throw Error(source_of(line), "{} has {} registers, not {}", describe(thread), thread.registers, from);
  }
  thread.registers = to;
  if (!machine.meet(group, kSetRegisters, nullptr, "the rest of the warpgroup to trade registers", line)) return;
  while (block.spare_registers < to - from) {
    machine.sleep(block.wanting_registers, "other warpgroups to give up registers", line);
  }
  block.spare_registers -= to - from;
  machine.wake(block.wanting_registers);
  machine.wake(group.waiting);
}

// ---- Barriers that count threads.

/// Counts `arriving` threads, and ends the barrier's round if they are the last. True if it did.
static bool count(ThreadBarrier& barrier, int arriving, int expected, bool orders) {
  barrier.arrived += arriving;
  if (barrier.arrived < expected) return false;
  barrier.arrived = 0;
  if (orders) {
    barrier.gathering.publish();
    barrier.gathering.clear();
    for (Thread* thread : barrier.waiting) barrier.gathering.teach_member(thread->observer);
  }
  machine_of(running()).wake(barrier.waiting);
  return true;
}

// The hardware counts warps, each as 32 threads however many it has.
void sync_team(int name, int threads, bool waits, int line) {
  Thread& thread = running();
  Block& block = *thread.block;
  Machine& machine = machine_of(thread);
  const int all = static_cast<int>(block.warps.size()) * kWarpSize;
  const int expected = threads == 0 ? all : threads;
  if (name < 0 || name >= kNamedBarriers || expected % kWarpSize != 0) {
    throw Error(source_of(line), "the device has no barrier {} for {} threads", name, threads);
  }
  const char* what = expected == all ? "a block barrier" : "a team barrier";
  Meeting& warp = warp_of(thread);
  if (!machine.meet(warp, kNamedBarrier + name, nullptr, what, line)) return;

  ThreadBarrier& barrier = block.named[name];
  if (barrier.arrived != 0 && barrier.expected != expected) {
    throw Error(source_of(line), "barrier {} is used for {} threads and for {} at once", name, barrier.expected,
                expected);
  }
  barrier.expected = expected;
  const bool checked = machine.grid.checked;
  if (checked) {
    for (Thread& lane : warp.members) barrier.gathering.add(lane.observer);
  }
  if (waits) {
    barrier.waiting.insert(barrier.waiting.end(), warp.waiting.begin(), warp.waiting.end());
    warp.waiting.clear();
  }
  machine.wake(warp.waiting);
  const bool complete = count(barrier, kWarpSize, expected, checked);
  if (complete && expected == all) machine.report_suspicion();
  if (!waits) return;
  if (!complete) return machine.sleep(barrier.waiting, what, line);
  if (checked) barrier.gathering.teach_member(thread.observer);
}

void sync_grid(int line) {
  Machine& machine = machine_of(running());
  sync_team(0, 0, true, line);
  if (Thread& thread = running(); thread.index == 0) {
    if (machine.grid.checked) machine.grid_signal.release(thread.observer);
    if (!count(machine.grid_barrier, 1, machine.grid.blocks, false)) {
      machine.sleep(machine.grid_barrier.waiting, "a grid barrier", line);
    }
    machine.grid_signal.acquire(thread.observer);
  }
  sync_team(0, 0, true, line);
}

// ---- Phase barriers.

// The barrier's own bytes are in the history, which catches a use before its initialisation and a buffer laid over it.
void init_barrier(const Place& place, int arrivals) {
  Thread& thread = running();
  Block& block = *thread.block;
  locate(place, sizeof(uint64_t), sizeof(uint64_t));
  record(block, place, sizeof(uint64_t), Use::Write, thread.observer.now());
  if (arrivals < 1 || arrivals >= 1 << 20) {
    throw Error(source_of(place.line), "a barrier cannot count {} arrivals", arrivals);
  }
  block.phase_barriers[block.address(place)] = {block.barriers_made++, arrivals, arrivals};
}

PhaseBarrier& phase_barrier(Block& block, const Place& place) {
  const Thread& thread = running();
  record(block, place, sizeof(uint64_t), Use::Read, thread.observer.now());
  const auto found = block.phase_barriers.find(thread.block->address(place));
  if (found == block.phase_barriers.end()) {
    throw Error(source_of(place.line), "{} uses `{}` at byte {}, where no barrier was initialised", describe(thread),
                machine_of(thread).grid.listing.name(place.span), place.offset);
  }
  return found->second;
}

void deliver(PhaseBarrier& barrier, int64_t bytes) {
  barrier.missing_bytes -= bytes;
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return;
  barrier.missing_arrivals = barrier.arrivals;
  barrier.gathering.add(running().observer.slot(kBarrier, barrier.number), ++barrier.completed);
  barrier.gathering.publish();
  machine_of(running()).wake(barrier.waiting);
}

void count_arrival(PhaseBarrier& barrier, const Place& place) {
  const Thread& thread = running();
  if (barrier.missing_arrivals == 0) {
    throw Error(source_of(place.line), "{} arrives on `{}`, which has had its {} arrivals and still expects {} bytes",
                describe(thread), machine_of(thread).grid.listing.name(place.span), barrier.arrivals,
                barrier.missing_bytes);
  }
  barrier.missing_arrivals--;
}

void arrive(const Place& place, int bytes, bool counts) {
  Thread& thread = running();
  PhaseBarrier& barrier = phase_barrier(*thread.block, place);
  barrier.missing_bytes += bytes;
  if (counts) {
    count_arrival(barrier, place);
    barrier.gathering.add(thread.observer);
  }
  deliver(barrier, 0);
}

// Matrix units may read what these copies wrote without a fence, as they do in NVIDIA's own pipelines.
void arrive_after_loads(const Place& place) {
  Thread& thread = running();
  const uint32_t group = ++thread.committed[static_cast<int>(Queue::Loads)];
  thread.arrivals.push_back(group);
  thread.loads.retire(group);
  Gathering& gathering = phase_barrier(*thread.block, place).gathering;
  for (const Role role : {kLoads, kFencedLoads}) gathering.add(thread.observer.slot(role, thread.index), group);
  arrive(place, 0, true);
}

void await_phase(const Place& place, int parity) {
  Thread& thread = running();
  PhaseBarrier& barrier = phase_barrier(*thread.block, place);
  while (barrier.completed % 2 == (parity & 1)) {
    machine_of(thread).sleep(barrier.waiting, "a phase of", place.line, &place);
  }
  barrier.loads.retire(barrier.completed);
  barrier.gathering.teach(thread.observer);
  barrier.from_cluster.acquire(thread.observer);
}

// ---- Queues.

void commit(Queue queue) {
  Thread& thread = running();
  thread.committed[static_cast<int>(queue)]++;
  if (queue != Queue::Matrix) return;
  // The hardware may need a product of its own to close the group.
  Meeting& meeting = group_of(thread).meeting;
  if (meeting.members.size() != kGroupSize) throw Error({}, "committing a wgmma needs a whole warpgroup");
  if (machine_of(thread).meet(meeting, kCommit, nullptr, "the rest of the warpgroup to commit", 0))
    machine_of(thread).wake(meeting.waiting);
}

void wait(Queue queue, int pending) {
  Thread& thread = running();
  uint32_t last = thread.committed[static_cast<int>(queue)];
  const auto is_counted = [&] { return queue != Queue::Loads || !std::ranges::binary_search(thread.arrivals, last); };
  for (; last > 0 && (!is_counted() || pending-- > 0);) --last;
  uint32_t& retired = thread.observer.own[queue == Queue::Loads ? kLoads : queue == Queue::Stores ? kStores : kMatrix];
  retired = std::max(retired, last);
  WorkQueue& work = queue == Queue::Loads    ? thread.loads
                    : queue == Queue::Stores ? thread.stores
                                             : group_of(thread).products;
  work.retire(retired);
}

}  // namespace tegula::simulator
