#include "runtime/simulator/marks.h"

#include <algorithm>
#include <limits>

namespace tegula::simulator {

constexpr Mark kFirstRead = kUnwritten + 1;

static bool has_any(std::span<const Mark> marks) {
  return std::ranges::any_of(marks, [](Mark mark) { return mark != kWritten; });
}

/// Reports what an earlier statement read and did not assign. A helper's lines belong to the statement that calls it.
static void move_on_to(Thread& thread, int line) {
  if (thread.carried.empty() || thread.carried_at == line) return;
  const Listing& listing = machine_of(thread).grid.listing;
  if (!listing.is_in_helper(line) && !listing.is_in_helper(thread.carried_at)) use_marks(thread);
}

Mark mark_of_read(const Place& place, const std::function<Error()>& report) {
  std::vector<UnwrittenRead>& reads = machine_of(running()).unwritten_reads;
  const auto is_it = [&](const UnwrittenRead& read) {
    return read.buffer == place.span.origin && read.line == place.line;
  };
  const size_t index = std::ranges::find_if(reads, is_it) - reads.begin();
  // With no mark left, the value is not followed.
  if (kFirstRead + index > std::numeric_limits<Mark>::max()) return kWritten;
  if (index == reads.size()) reads.push_back({place.span.origin, place.line, report()});
  return static_cast<Mark>(kFirstRead + index);
}

void carry(Thread& thread, std::span<const Mark> marks, int line) {
  if (!has_any(marks)) return;
  move_on_to(thread, line);
  thread.carried.assign(marks.begin(), marks.end());
  thread.carried_at = line;
}

Mark* marks_at(Block& block, const Place& place) {
  if (place.span.space == Space::Shared) return block.marks.empty() ? nullptr : &block.marks[block.address(place)];
  if (place.span.space == Space::Unwatched) {  // A variable, which has no marks beside it.
    block.blank_marks.assign(place.span.bytes, kWritten);
    return block.blank_marks.data() + place.offset;
  }
  return reinterpret_cast<Mark*>(place.span.base + place.span.bytes + place.offset);
}

void mark_as_read(const Thread& thread, const Place& place, int bytes) {
  const auto report = [&] {
    return Error(source_of(place.line),
                 "read of uninitialised registers: {} reads an element of `{}` that nothing wrote", describe(thread),
                 machine_of(thread).grid.listing.name(place.span))
        .hint("write all of it first, as T.clear or T.fill does");
  };
  for (Mark& mark : std::span(marks_at(*thread.block, place), bytes)) {
    if (mark == kUnwritten) mark = mark_of_read(place, report);
  }
}

static void read_marks(Thread& thread, const Place& place, int bytes) {
  Mark* const marks = marks_at(*thread.block, place);
  if (marks == nullptr || !has_any({marks, static_cast<size_t>(bytes)})) return;
  // The next read has a report of its own.
  const Marks before(marks, marks + bytes);
  mark_as_read(thread, place, bytes);
  carry(thread, {marks, before.size()}, place.line);
  std::ranges::copy(before, marks);
}

static void write_marks(Thread& thread, const Place& place, int bytes) {
  Block& block = *thread.block;
  move_on_to(thread, place.line);
  Marks& carried = thread.carried;
  if (!carried.empty() && place.span.space == Space::Shared)
    block.marks.resize(block.memory.size() * sizeof(Block::Chunk));
  Mark* const marks = marks_at(block, place);
  if (marks == nullptr) return;
  if (std::ssize(carried) == bytes) {
    std::ranges::copy(carried, marks);
  } else {
    std::fill_n(marks, bytes, carried.empty() ? kWritten : std::ranges::max(carried));
  }
  carried.clear();
}

void follow_marks(Thread& thread, const Place& place, int bytes, Use use) {
  const bool has_marks = place.span.space == Space::Local || place.span.space == Space::Shared;
  if (has_marks && use == Use::Write) return write_marks(thread, place, bytes);
  if (has_marks && use != Use::AtomicStore) read_marks(thread, place, bytes);
  if (use != Use::Read) use_marks(thread);
  if (has_marks && use == Use::AtomicStore) write_marks(thread, place, bytes);
}

void use_marks(Thread& thread) {
  if (thread.carried.empty()) return;
  Machine& machine = machine_of(thread);
  const UnwrittenRead& read = machine.unwritten_reads[std::ranges::max(thread.carried) - kFirstRead];
  thread.carried.clear();
  // No other thread is going to write this one's registers.
  if (read.buffer > 0) throw Error(read.report);
  machine.suspect_until_end(read.report);
}

}  // namespace tegula::simulator
