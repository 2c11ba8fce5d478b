// What the blocks of a cluster do to each other. Each block has its own clocks, so what they know passes by Signal.
#include <cstring>

#include "runtime/simulator/marks.h"

namespace tegula::simulator {

Block& peer(int rank, int line) {
  const Thread& thread = running();
  const std::vector<Block*>& blocks = thread.block->cluster->blocks;
  if (rank < 0 || rank >= std::ssize(blocks)) {
    throw Error(source_of(line), "access out of range: {} names block {} of a cluster of {}", describe(thread), rank,
                blocks.size());
  }
  if (blocks[rank] == nullptr) {
    throw Error(source_of(line), "{} reaches block {} of its cluster, which has ended", describe(thread), rank);
  }
  return *blocks[rank];
}

void arrive_in_cluster(bool releases, int line) {
  Thread& thread = running();
  Cluster& cluster = *thread.block->cluster;
  if (thread.cluster_round) {
    throw Error(source_of(line), "{} arrives at its cluster's barrier again, with no T.cluster_wait", describe(thread));
  }
  if (releases && machine_of(thread).grid.checked) cluster.gathered.release(thread.observer);
  thread.cluster_round = cluster.rounds;
  ++cluster.arrived;
  machine_of(thread).end_round(cluster);
}

void wait_for_cluster(int line) {
  Thread& thread = running();
  Cluster& cluster = *thread.block->cluster;
  if (thread.cluster_round.value_or(cluster.rounds) == cluster.rounds) {
    machine_of(thread).sleep(cluster.waiting, "the rest of the cluster", line);
  }
  thread.cluster_round.reset();
  cluster.published.acquire(thread.observer);
}

void arrive_at(const Place& barrier, int block) {
  PhaseBarrier& theirs = phase_barrier(peer(block, barrier.line), barrier);
  if (machine_of(running()).grid.checked) theirs.from_cluster.release(running().observer);
  count_arrival(theirs, barrier);
  deliver(theirs, 0);
}

void send(const Place& to, const void* value, int bytes, int block) {
  Thread& thread = running();
  Block& receiver = peer(block, to.line);
  use_marks(thread);
  record(receiver, to, bytes, Use::Write, thread.observer.now());
  std::memcpy(receiver.shared() + thread.block->address(to), value, bytes);
}

}  // namespace tegula::simulator
