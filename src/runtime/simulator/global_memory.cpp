// Checks of accesses to global memory, and the reports of those that fail.
#include "runtime/simulator/global_memory.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "runtime/simulator/marks.h"

namespace tegula::simulator {

std::string GlobalMemory::Tensor::element_at(int64_t offset) const {
  std::vector<size_t> axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::stable_sort(axes, std::greater(), [&](size_t axis) { return strides[axis]; });
  std::vector<std::string> indices(shape.size(), "0");
  int64_t rest = offset * 8 / element_bits;
  for (const size_t axis : axes) {
    if (shape[axis] == 1 || strides[axis] <= 0) continue;
    indices[axis] = std::to_string(rest / strides[axis]);
    rest %= strides[axis];
  }
  return text("[{}]", join(indices));
}

/// "thread 3 of block 1 reads `C[0, 3]`".
static std::string describe(const Access& access, const GlobalMemory::Tensor* tensor, int64_t offset) {
  const std::string whole = describe(access);
  if (tensor == nullptr) return text("{} at byte {}", whole, offset);
  return text("{}{}`", whole.substr(0, whole.size() - 1), tensor->element_at(offset));
}

static Error race_between(const Access& earlier, const std::string& later, const Access& access) {
  const SourceLocation where = source_of(earlier.line);
  const std::string both = text("{}, after {}{}", later, describe(earlier), where ? " at " + where.brief() : "");
  if (earlier.block == access.block) {
    return {source_of(access.line), "global-memory race: {}, with no {} in between", both,
            earlier.stamp.role == kPlain ? "barrier" : "wait for that to finish"};
  }
  return Error(source_of(access.line), "global-memory race: {}, and nothing orders the two blocks", both)
      .hint(
          "blocks run in any order: use atomics, such as T.atomic_add, or give each block a part of its own and "
          "combine them in a second T.Kernel. A flag orders them only if its atomics are a release and an acquire");
}

void access_global(Thread& thread, const Place& place, int bytes, const Access& access, bool rewrites) {
  Machine& machine = machine_of(thread);
  const Grid& grid = machine.grid;
  History& history = grid.global.history;
  const GlobalMemory::Tensor* tensor = grid.global.tensor_of(place.span);
  char* const start = place.span.base + place.offset;
  const auto address = std::bit_cast<int64_t>(start);
  const Observer* observer = &thread.observer;
  if (access.use != Use::Read) thread.unordered_write = place.line;
  // A load that the compiler made early races with nothing: its value may never be used.
  const std::optional<Hazard> hazard = access.use == Use::Read && grid.listing.is_speculative(place.line)
                                           ? Hazard{Hazard::Kind::Unwritten, address, {}}
                                           : history.add(access, address, bytes, {&observer, 1}, rewrites);
  if (!hazard) return;
  const auto described = [&](const Access& one, int64_t at) {
    return describe(one, tensor, place.offset + at - address);
  };
  if (hazard->kind != Hazard::Kind::Unwritten) {
    machine.drop_suspicion();
    throw race_between(hazard->earlier, described(access, hazard->address), access);
  }
  if (tensor == nullptr || !tensor->starts_unwritten) return;
  const auto report_of = [&](int64_t at) {
    Access read = access;
    read.use = Use::Read;
    return Error(source_of(place.line), "read of uninitialised global memory: {}, which nothing wrote",
                 described(read, at))
        .hint("a workspace or an allocated output starts with any contents: write it first");
  };
  if (access.use != Use::Read) {
    // The flags of a split last wave need no clearing, and only such a launch is both of these.
    if (!grid.launch.persistent || !grid.launch.cooperative) machine.suspect_until_end(report_of(hazard->address));
    return;
  }
  Marks marks(bytes, kWritten);
  for (int byte = 0; byte < bytes; byte++) {
    if (history.is_written(address + byte, access.buffer)) continue;
    marks[byte] = mark_of_read(place, [&] { return report_of(address + byte); });
    // So that every run is the same.
    start[byte] = tensor->element_bits > 8 ? ~0 : 0;
  }
  carry(thread, marks, place.line);
}

}  // namespace tegula::simulator
