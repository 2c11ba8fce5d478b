// Checks of accesses, and the reports of those that fail.
#include <algorithm>
#include <cstring>

#include "runtime/simulator/marks.h"

namespace tegula::simulator {

void reject(const Place& place, int bytes, int alignment) {
  const Thread& thread = running();
  const std::string name = machine_of(thread).grid.listing.name(place.span);
  if (place.offset < 0 || place.offset > place.span.bytes - bytes) {
    throw Error(source_of(place.line), "access out of range: {} touches bytes {} to {} of `{}`, which has {} bytes",
                describe(thread), place.offset, place.offset + bytes - 1, name, place.span.bytes);
  }
  throw Error(source_of(place.line),
              "misaligned access: {} touches {} bytes at byte {} of `{}`, whose address is not a multiple of {}",
              describe(thread), bytes, place.offset, name, alignment);
}

char* locate(const Place& place, int bytes, int alignment) {
  char* address = place.span.base + place.offset;
  if (place.offset < 0 || place.offset > place.span.bytes - bytes ||
      reinterpret_cast<uintptr_t>(address) % alignment != 0) {
    reject(place, bytes, alignment);
  }
  return address;
}

std::string describe(const Access& access) {
  const Grid& grid = machine_of(running()).grid;
  std::string who = text("thread {} of block {}", access.thread, access.block);
  switch (access.stamp.role) {
    case kLoads: who = "an asynchronous copy by " + who; break;
    case kStores: who = "a bulk store by " + who; break;
    case kBarrier: who = "a bulk load by " + who; break;
    case kMatrix: who = text("a matrix product of warpgroup {}", access.thread / kGroupSize); break;
    default: break;
  }
  const bool reads = access.use == Use::Read || access.use == Use::AtomicLoad;
  return text("{} {} `{}`", who, reads ? "reads" : "writes", grid.listing.name({.origin = access.buffer}));
}

static void report(const Hazard& hazard, const Access& access, int64_t byte, Block& block) {
  Machine& machine = *block.machine;
  const SourceLocation where = source_of(access.line);
  if (hazard.kind == Hazard::Kind::Unwritten) {
    Access read = access;
    read.use = Use::Read;
    machine.suspect(
        Error(where, "read of uninitialised shared memory: {} at byte {}, which nothing wrote", describe(read), byte));
    return;
  }
  machine.drop_suspicion();
  const char* missing = hazard.kind == Hazard::Kind::Unfenced ? "proxy fence by the writer"
                        : hazard.earlier.stamp.role == kPlain ? "barrier"
                                                              : "wait for that to finish";
  const SourceLocation earlier = source_of(hazard.earlier.line);
  throw Error(where, "shared-memory race: {} at byte {}, after {}{}, with no {} in between", describe(access), byte,
              describe(hazard.earlier), earlier ? " at " + earlier.brief() : "", missing);
}

/// `thread` makes the access, and each of `observers` must be entitled to it.
static void add(Thread& thread, Block& target, const Place& place, int bytes, const Access& access,
                std::span<const Observer* const> observers, const void* value) {
  if (place.span.space == Space::Unwatched) return;
  const bool rewrites =
      access.use == Use::Write && value != nullptr && std::memcmp(place.span.base + place.offset, value, bytes) == 0;
  if (place.span.space == Space::Global) {
    access_global(thread, place, bytes, access, rewrites);
  } else {
    const int64_t address = thread.block->address(place);
    if (const auto hazard = target.history->add(access, address, bytes, observers, rewrites)) {
      report(*hazard, access, place.offset + hazard->address - address, target);
    }
  }
  if (&target == thread.block) follow_marks(thread, place, bytes, access.use);
}

void record(Block& target, const Place& place, int bytes, Use use, const Stamp& stamp,
            std::span<const Observer* const> observers, const void* value, const Block* counting) {
  locate(place, bytes, 1);
  if (!target.history) return;
  Thread& thread = running();
  const Observer* own = &thread.observer;
  const int clocks = stamp.role == kBarrier ? (counting ? counting : &target)->index : own->block;
  add(thread, target, place, bytes, {stamp, use, kWholeByte, own->thread, place.span.origin, place.line, clocks},
      observers.empty() ? std::span(&own, 1) : observers, value);
}

void access_as(Thread& thread, const Place& place, int bytes, Use use, const void* value, int halves) {
  if (!thread.block->history) return;
  if (place.span.space == Space::Local) return follow_marks(thread, place, bytes, use);
  const Observer* own = &thread.observer;
  add(thread, *thread.block, place, bytes,
      {own->now(), use, halves, own->thread, place.span.origin, place.line, own->block}, {&own, 1}, value);
}

void access(const Place& place, int bytes, Use use, const void* value, int halves) {
  access_as(running(), place, bytes, use, value, halves);
}

void after_atomic(const Place& place, bool acquires, bool releases, bool polls) {
  Thread& thread = running();
  Machine& machine = machine_of(thread);
  // A fence lends its order to the relaxed atomics around it. Taking it to do so for all of them reports no false race.
  if (machine.grid.listing.has_fences()) acquires = releases = true;
  if (machine.grid.checked && (acquires || releases)) {
    Signal& flag =
        (place.span.space == Space::Shared ? thread.block->flags : machine.flags)[place.span.base + place.offset];
    if (acquires) flag.acquire(thread.observer);
    if (releases) flag.release(thread.observer);
  }
  if (polls) {
    machine.poll(place);
  } else {
    machine.note_progress();
  }
}

void lend(const Span& buffer) {
  if (buffer.space == Space::Local) std::fill_n(marks_at(*running().block, {buffer}), buffer.bytes, kWritten);
  if (buffer.origin < 0) machine_of(running()).grid.global.tensors[-1 - buffer.origin].starts_unwritten = false;
}

char* shared_memory(long long offset, long long bytes, int line) {
  const Thread& thread = running();
  const Grid& grid = machine_of(thread).grid;
  if (offset < 0 || offset + bytes > grid.launch.shared_bytes) {
    throw Error(source_of(line), "access out of range: `{}` takes bytes {} to {} of a shared memory of {} bytes",
                grid.listing.name({.origin = line}), offset, offset + bytes - 1, grid.launch.shared_bytes);
  }
  return thread.block->shared() + offset;
}

int64_t swizzled(int64_t address, int swizzle_bytes) {
  return swizzle_bytes == 0 ? address : address ^ (address / 128 % (swizzle_bytes / 16) * 16);
}

}  // namespace tegula::simulator
