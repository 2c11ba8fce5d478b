// The state of the simulated device, and the scheduler of its threads. A thread runs until it has to wait.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <exception>
#include <functional>
#include <list>
#include <map>
#include <optional>

#include "runtime/simulator/fiber.h"
#include "runtime/simulator/global_memory.h"
#include "runtime/simulator/listing.h"

namespace tegula::simulator {

constexpr int kWarpSize = 32;
constexpr int kWideWaveSize = 64;
constexpr int kGroupSize = 128;
constexpr int kNamedBarriers = 16;

struct Block;
class Machine;
class TensorMemory;
struct Thread;
using Threads = std::vector<Thread*>;
using Marks = std::vector<Mark>;

/// Asynchronous work, which takes effect when something waits for its group or phase.
struct Deferred {
  uint32_t time;  ///< As in its accesses' stamps.
  Place shared;   ///< What it uses, for reports.
  std::function<void()> effect;
};

struct WorkQueue {
  std::vector<Deferred> pending;

  /// Carries out the work up to and including `time`.
  void retire(uint32_t time);
};

struct Thread {
  Block* block = nullptr;
  int index = 0;  ///< In the block.
  char* stack = nullptr;
  Context context;
  bool finished = false;
  Observer observer;

  WorkQueue loads, stores;
  uint32_t committed[3] = {};             ///< Groups closed so far, for each Queue.
  std::vector<uint32_t> arrivals;         ///< The groups of loads that an arrival closed, which waits do not count.
  int registers = 0;                      ///< 0 until it first trades them.
  std::optional<uint32_t> cluster_round;  ///< That at which it has arrived, and for which it has yet to wait.

  void* request = nullptr;                 ///< Its arguments to the instruction that its warp is meeting for.
  std::array<const char*, 4> polled = {};  ///< The last addresses that it found unchanged.

  int unordered_write = 0;  ///< The line of a write to a tensor that no barrier has ordered yet.

  Marks carried;  ///< Those of what the statement at the line `carried_at` has read, if it has any.
  int carried_at = 0;

  // Where it waits, for the report of a deadlock.
  const char* waits_for = nullptr;
  int waits_at = 0;
  const Place* waits_on = nullptr;

  int lane() const { return index % kWarpSize; }
};

/// Where the threads of a warp or warpgroup gather to run one instruction.
struct Meeting {
  std::span<Thread> members;
  Threads waiting;
  int instruction = 0;
};

struct Warpgroup {
  Meeting meeting;
  WorkQueue products;
};

struct ThreadBarrier {
  int arrived = 0;
  int expected = 0;
  Threads waiting;
  Gathering gathering;
};

struct PhaseBarrier {
  int number = 0;
  int arrivals = 0;
  int missing_arrivals = 0;
  int64_t missing_bytes = 0;
  uint32_t completed = 0;
  Threads waiting;
  Gathering gathering;
  WorkQueue loads;
  Signal from_cluster;
};

/// Blocks that run together, and the barrier at which all their threads meet. A block by itself is a cluster too.
struct Cluster {
  std::vector<Block*> blocks;  ///< Null once it has ended.
  int running = 0;
  int arrived = 0;
  uint32_t rounds = 0;
  Threads waiting;
  Signal gathered, published;
};

struct Block {
  struct alignas(16) Chunk {
    char bytes[16];
  };

  Machine* machine = nullptr;
  std::shared_ptr<Cluster> cluster;
  int index = 0;    ///< In the grid.
  int running = 0;  ///< Threads that have not finished.
  std::vector<Chunk> memory;
  std::optional<History> history;
  Marks marks;        ///< Of `memory`; empty until a byte has one.
  Marks blank_marks;  ///< For whichever variable an instruction takes as its operand.
  std::vector<Thread> threads;
  std::vector<Meeting> warps;
  std::vector<Meeting> wide_waves;
  std::vector<Warpgroup> groups;
  ThreadBarrier named[kNamedBarriers];
  std::map<int64_t, PhaseBarrier> phase_barriers;  ///< By address.
  std::map<const char*, Signal> flags;             ///< What atomics have released at each shared address.
  int barriers_made = 0;
  int spare_registers = 0;
  Threads wanting_registers;
  std::shared_ptr<TensorMemory> tensor_memory;  ///< Null until a thread uses it.

  int rank() const { return index % static_cast<int>(cluster->blocks.size()); }
  char* shared() { return reinterpret_cast<char*>(memory.data()); }
  /// From the start of this block's shared memory.
  int64_t address(const Place& place) { return place.span.base + place.offset - shared(); }
};

/// One launch, shared by the machines that run it.
struct Grid {
  const Artifact::Launch& launch;
  const Listing& listing;
  GlobalMemory& global;
  void (*entry)(const Span* arguments);
  const Span* arguments;
  int blocks;
  bool checked;
  size_t stack_bytes;
  std::atomic<int64_t> next_block = 0;
};

/// The first read that a line has made of a buffer's unwritten bytes.
struct UnwrittenRead {
  int buffer;  ///< As Span::origin.
  int line;
  Error report;
};

/// Runs blocks of a grid on the calling host thread: one at a time, unless they wait for each other.
class Machine {
 public:
  explicit Machine(Grid& grid) : grid(grid), stacks_(grid.stack_bytes) {}

  /// Returns when no block is left. Throws the first fault.
  void run();

  /// Suspends the running thread until `wake` is called on `waiting`.
  void sleep(Threads& waiting, const char* what, int line, const Place* on = nullptr);
  void wake(Threads& waiting);
  /// Ends the round of the cluster's barrier, if every thread that is left has arrived.
  void end_round(Cluster& cluster);
  /// Lets others run, for a thread that has found an unchanged value at `place`.
  void poll(const Place& place);
  void note_progress() { idle_polls_ = 0; }
  /// Joins a meeting. The last thread to come gets true, runs the instruction for all, and wakes the others.
  bool meet(Meeting& meeting, int instruction, void* request, const char* what, int line);

  /// A read of unwritten memory is often half of a race, which says more. So it is reported only once it is clear that
  /// no write is coming: at the block's next barrier, at its end, or in place of another fault.
  void suspect(Error error);
  /// The same for global memory, which any block of the launch may yet write.
  void suspect_until_end(const Error& error);
  void report_suspicion();
  void drop_suspicion();

  Grid& grid;
  ThreadBarrier grid_barrier;
  Signal grid_signal;
  std::map<const char*, Signal> flags;  ///< What atomics have released at each global address.
  std::vector<UnwrittenRead> unwritten_reads;

 private:
  static void thread_main();
  bool admit();
  void populate(Block& block);
  void resume(Thread& thread);
  void check_drained(const WorkQueue& queue, const Thread& thread, const char* work) const;
  void finish(Thread& thread);
  [[noreturn]] void report_deadlock() const;

  Stacks stacks_;
  std::list<Block> resident_;
  std::deque<Thread*> ready_;
  Context scheduler_;
  std::exception_ptr fault_;
  std::optional<Error> suspicion_, lasting_suspicion_;
  int64_t idle_polls_ = 0;
};

/// The thread whose fiber is running.
Thread& running();
inline Machine& machine_of(const Thread& thread) { return *thread.block->machine; }
/// "thread 3 of block 0".
std::string describe(const Thread& thread);
/// The user's line behind a line of the running kernel.
SourceLocation source_of(int line);

}  // namespace tegula::simulator
