#include "runtime/simulator/machine.h"

#include <algorithm>
#include <cstring>

#include "runtime/simulator/marks.h"
#include "runtime/simulator/tensor_memory.h"
#include "support/integers.h"
#include "support/interrupt.h"

namespace tegula::simulator {

// After this many polls in a row that see nothing new, another block is started in case it is the one awaited.
constexpr int64_t kPollsBeforeAdmission = 1 << 12;
constexpr int64_t kPollsBeforeDeadlock = 1 << 21;

static thread_local Thread* running_thread = nullptr;

Thread& running() { return *running_thread; }

std::string describe(const Thread& thread) { return text("thread {} of block {}", thread.index, thread.block->index); }

SourceLocation source_of(int line) { return machine_of(running()).grid.listing.where(line); }

void WorkQueue::retire(uint32_t time) {
  auto work = pending.begin();
  for (; work != pending.end() && work->time <= time; ++work) work->effect();
  pending.erase(pending.begin(), work);
}

void Machine::run() {
  constexpr int kTurnsBetweenInterrupts = 64;
  int64_t turns = 0;
  try {
    while (admit()) {
      if (grid.launch.cooperative && grid.next_block < grid.blocks) continue;
      while (!ready_.empty()) {
        Thread* thread = ready_.front();
        ready_.pop_front();
        resume(*thread);
        if (++turns % kTurnsBetweenInterrupts == 0) allow_interrupt();
      }
      if (!resident_.empty()) report_deadlock();
    }
  } catch (const Error&) {
    grid.next_block = grid.blocks;
    if (lasting_suspicion_) throw Error(*lasting_suspicion_);
    report_suspicion();
    throw;
  } catch (...) {
    grid.next_block = grid.blocks;
    throw;
  }
  if (lasting_suspicion_) throw Error(*lasting_suspicion_);
}

bool Machine::admit() {
  const int count = std::max(grid.launch.cluster_blocks, 1);
  const int64_t first = grid.next_block.fetch_add(count);
  if (first >= grid.blocks) return false;
  const auto cluster = std::make_shared<Cluster>();
  cluster->running = count * grid.launch.threads;
  for (int rank = 0; rank < count; ++rank) {
    Block& block = resident_.emplace_back();
    block.machine = this;
    block.cluster = cluster;
    block.index = static_cast<int>(first + rank);
    block.running = grid.launch.threads;
    cluster->blocks.push_back(&block);
    populate(block);
  }
  return true;
}

void Machine::end_round(Cluster& cluster) {
  if (cluster.arrived == 0 || cluster.arrived < cluster.running) return;
  cluster.arrived = 0;
  ++cluster.rounds;
  cluster.published = cluster.gathered;
  wake(cluster.waiting);
}

void Machine::populate(Block& block) {
  const int threads = grid.launch.threads;
  block.memory.resize(grid.launch.shared_bytes / sizeof(Block::Chunk) + 1);
  if (grid.checked) {
    std::memset(block.shared(), 0xff, grid.launch.shared_bytes);
    block.history.emplace(Space::Shared);
  }
  block.threads.resize(threads);
  const std::span<Thread> all(block.threads);
  for (int index = 0; index < threads; index++) {
    Thread& thread = all[index];
    thread.block = &block;
    thread.index = index;
    thread.observer.block = block.index;
    thread.observer.thread = index;
    thread.observer.group = thread.observer.thread - index % kGroupSize;
    thread.observer.threads = threads;
    thread.stack = stacks_.take();
    thread.context = make_context(thread_main, thread.stack, stacks_.bytes());
    ready_.push_back(&thread);
    if (index % kWarpSize == 0) block.warps.push_back({all.subspan(index, std::min(kWarpSize, threads - index))});
    if (index % kWideWaveSize == 0)
      block.wide_waves.push_back({all.subspan(index, std::min(kWideWaveSize, threads - index))});
    if (index % kGroupSize == 0) block.groups.push_back({{all.subspan(index, std::min(kGroupSize, threads - index))}});
  }
}

void Machine::thread_main() {
  Thread& thread = running();
  Machine& machine = machine_of(thread);
  try {
    machine.grid.entry(machine.grid.arguments);
    use_marks(thread);
  } catch (...) {
    machine.fault_ = std::current_exception();
  }
  thread.finished = true;
  switch_context(thread.context, machine.scheduler_);
}

void Machine::resume(Thread& thread) {
  running_thread = &thread;
  switch_context(scheduler_, thread.context);
  if (fault_) std::rethrow_exception(fault_);
  if (thread.finished) finish(thread);
}

void Machine::check_drained(const WorkQueue& queue, const Thread& thread, const char* work) const {
  if (queue.pending.empty() || !grid.checked) return;
  const Place& shared = queue.pending.front().shared;
  throw Error(grid.listing.where(shared.line), "block {} ends while {} `{}` is still pending", thread.block->index,
              work, grid.listing.name(shared.span))
      .hint("wait for it before the kernel ends");
}

void Machine::finish(Thread& thread) {
  note_progress();
  stacks_.give_back(thread.stack);
  check_drained(thread.stores, thread, "a bulk store from");
  check_drained(thread.block->groups[thread.index / kGroupSize].products, thread, "a matrix product that reads");
  Block* block = thread.block;
  Cluster& cluster = *block->cluster;
  --cluster.running;
  if (thread.cluster_round == cluster.rounds) --cluster.arrived;
  end_round(cluster);
  if (--block->running > 0) return;
  *std::ranges::find(cluster.blocks, block) = nullptr;
  report_suspicion();
  for (const auto& entry : block->phase_barriers) check_drained(entry.second.loads, thread, "a bulk load into");
  if (block->tensor_memory) block->tensor_memory->check_freed(*block);
  resident_.remove_if([&](const Block& other) { return &other == block; });
}

void Machine::sleep(Threads& waiting, const char* what, int line, const Place* on) {
  Thread& thread = running();
  thread.waits_for = what;
  thread.waits_at = line;
  thread.waits_on = on;
  waiting.push_back(&thread);
  switch_context(thread.context, scheduler_);
}

void Machine::wake(Threads& waiting) {
  ready_.insert(ready_.end(), waiting.begin(), waiting.end());
  waiting.clear();
}

void Machine::poll(const Place& place) {
  Thread& thread = running();
  const char* address = place.span.base + place.offset;
  if (std::ranges::find(thread.polled, address) == thread.polled.end()) {
    std::shift_right(thread.polled.begin(), thread.polled.end(), 1);
    thread.polled.front() = address;
  } else {
    idle_polls_++;
  }
  thread.waits_for = "a change of";
  thread.waits_at = place.line;
  thread.waits_on = &place;
  if (idle_polls_ >= kPollsBeforeAdmission && admit()) note_progress();
  // Unchecked, the awaited block may be at work on another host thread.
  if (idle_polls_ > kPollsBeforeDeadlock && grid.checked) report_deadlock();
  ready_.push_back(&thread);
  switch_context(thread.context, scheduler_);
}

bool Machine::meet(Meeting& meeting, int instruction, void* request, const char* what, int line) {
  if (!meeting.waiting.empty() && meeting.instruction != instruction) {
    // Each of the two instructions needs every thread, so neither will ever run.
    static thread_local Threads stuck;
    stuck.clear();
    sleep(stuck, what, line);
  }
  meeting.instruction = instruction;
  running().request = request;
  if (meeting.waiting.size() + 1 == meeting.members.size()) return true;
  sleep(meeting.waiting, what, line);
  return false;
}

void Machine::suspect(Error error) {
  if (!suspicion_) suspicion_ = std::move(error);
}

void Machine::suspect_until_end(const Error& error) {
  if (!lasting_suspicion_) lasting_suspicion_ = error;
}

void Machine::drop_suspicion() {
  suspicion_.reset();
  lasting_suspicion_.reset();
}

void Machine::report_suspicion() {
  if (suspicion_) throw Error(*suspicion_);
}

void Machine::report_deadlock() const {
  const auto state_of = [&](const Thread& thread) -> std::string {
    if (thread.finished) return "finished";
    if (thread.waits_for == nullptr) return "not started";
    std::string state = text("waiting for {}", thread.waits_for);
    if (const Place* on = thread.waits_on) state += text(" `{}` (byte {})", grid.listing.name(on->span), on->offset);
    const SourceLocation where = grid.listing.where(thread.waits_at);
    return where ? state + " at " + where.brief() : state;
  };
  constexpr size_t kMostLines = 16;
  std::vector<std::string> lines;
  SourceLocation where;
  for (const Block& block : resident_) {
    for (size_t first = 0, end = 0; first < block.threads.size() && lines.size() < kMostLines; first = end) {
      const Thread& thread = block.threads[first];
      const std::string state = state_of(thread);
      while (end < block.threads.size() && state_of(block.threads[end]) == state) end++;
      const std::string who = end - first == 1 ? text("thread {}", first) : text("threads {} to {}", first, end - 1);
      lines.push_back(text("  {} of block {}: {}", who, block.index, state));
      if (!where && !thread.finished) where = grid.listing.where(thread.waits_at);
    }
  }
  throw Error(where, "deadlock: no thread can go on\n{}", join(lines, "\n"));
}

}  // namespace tegula::simulator
