// Exported kernels hold machine code that was compiled against these layouts. Add to them; never change them.
#include <gtest/gtest.h>

#include <cstddef>

#include "runtime/simulator/prelude/interface.h"
#include "support/shader_interface.h"

namespace tegula::simulator {
namespace {

template <class... Enums>
std::vector<int> numbers(Enums... enumerators) {
  return {static_cast<int>(enumerators)...};
}

#define EXPECT_SERVICE(slot, name, ...)                    \
  EXPECT_EQ(offsetof(Host, name), (slot) * sizeof(void*)); \
  EXPECT_TRUE((std::is_same_v<decltype(*Host::name), std::add_lvalue_reference_t<__VA_ARGS__>>)) << #name

/// What a `cpu` kernel that names its threads may call. Only simulated kernels, which are not saved, use the rest.
TEST(StoredInterface, FibersKeepTheirServices) {
  using Bits = unsigned long long;
  EXPECT_SERVICE(0, position, int(Position));
  EXPECT_SERVICE(1, reject, void(const Place&, int, int));
  EXPECT_SERVICE(2, access, void(const Place&, int, Use, const void*, int));
  EXPECT_SERVICE(3, after_atomic, void(const Place&, bool, bool, bool));
  EXPECT_SERVICE(4, shared_memory, char*(long long, long long, int));
  EXPECT_SERVICE(5, fail_assertion, void(const char*, const char*, int));
  EXPECT_SERVICE(6, shuffle, Bits(Exchange, Bits, int, int, int));
  EXPECT_SERVICE(7, elect, bool(int));
  EXPECT_SERVICE(8, meet_warp, bool(void*, void**, int));
  EXPECT_SERVICE(9, sync_warp, void(int));
  EXPECT_SERVICE(10, sync_team, void(int, int, bool, int));
  EXPECT_SERVICE(11, sync_grid, void(int));
  EXPECT_SERVICE(13, init_barrier, void(const Place&, int));
  EXPECT_SERVICE(14, arrive, void(const Place&, int, bool));
  EXPECT_SERVICE(15, await_phase, void(const Place&, int));
  EXPECT_SERVICE(16, commit, void(Queue));
  EXPECT_SERVICE(17, wait, void(Queue, int));
  EXPECT_SERVICE(18, fence_async_proxy, void());

  EXPECT_EQ(numbers(offsetof(Span, bytes), offsetof(Span, space), offsetof(Span, origin), sizeof(Span)),
            numbers(8, 16, 20, 24));
  EXPECT_EQ(numbers(offsetof(Place, offset), offsetof(Place, line), sizeof(Place)), numbers(24, 32, 40));
  EXPECT_EQ(numbers(Space::Global, Space::Shared, Space::Local), numbers(0, 1, 2));
  EXPECT_EQ(numbers(Position::Thread, Position::Block, Position::Blocks), numbers(0, 1, 2));
  EXPECT_EQ(numbers(Queue::Loads, Queue::Matrix, Queue::Stores), numbers(0, 1, 2));
  EXPECT_EQ(numbers(Exchange::Xor, Exchange::Up, Exchange::Down, Exchange::Index, Exchange::Ballot),
            numbers(0, 1, 2, 3, 4));
}

TEST(StoredInterface, ShadersKeepTheirConstantsAndTheirLog) {
  EXPECT_EQ(numbers(offsetof(PushConstants, blocks), offsetof(PushConstants, log), offsetof(PushConstants, words),
                    sizeof(PushConstants)),
            numbers(4, 8, 16, 128));
  EXPECT_EQ(numbers(offsetof(MessageLog, failure), offsetof(MessageLog, words), MessageLog::kWords),
            numbers(4, 8, 1 << 17));
}

}  // namespace
}  // namespace tegula::simulator
