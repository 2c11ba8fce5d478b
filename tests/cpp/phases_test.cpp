// Each phase's exit rule catches a planted violation, from the end of that phase on.
#include <gtest/gtest.h>

#include "ir/loops.h"
#include "ir/verify.h"
#include "passes/lower/barrier_numbers.h"

namespace tegula {
namespace {

template <class Node>
Stmt planted(Node node) {
  return {std::move(node), {}};
}

class ExitRule : public testing::Test {
 protected:
  static constexpr int64_t kSharedBytes = 1024;

  /// The verifier's complaint; empty if it has none.
  static std::string complaint(const Stmt& body, Phase done) {
    Program program;
    program.launches.push_back({.body = body});
    try {
      verify(program, "a pass", done, kSharedBytes);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  static void expect_caught(const Stmt& body, Phase phase, std::string_view rule) {
    EXPECT_EQ(complaint(body, static_cast<Phase>(static_cast<int>(phase) - 1)), "");
    EXPECT_NE(complaint(body, phase).find(rule), std::string::npos) << rule;
    EXPECT_NE(complaint(body, Phase::Lower), "");
  }

  Gemm product(const Buffer& sums, const MatrixUnit* unit) const {
    const Region operand = Region::whole(tile_);
    return {.a = operand, .b = operand, .c = Region::whole(sums), .clear = boolean(false), .unit = unit};
  }

  Buffer shared_at(int64_t offset) const {
    return changed(tile_, [&](BufferNode& node) { node.offset = offset; });
  }

  static Stmt zeroing(const Element& element) { return assign(element, 0, {}); }

  Buffer tile_ =
      changed(make_buffer("tile", DType::Float16, Scope::Shared, {8, 8}), [](BufferNode& node) { node.offset = 0; });
  Buffer free_ = make_buffer("free", DType::Float32, Scope::Fragment, {8, 8});
  Buffer laid_out_ = changed(free_, [](BufferNode& node) { node.layout = Layout::coalesced({8, 8}, 32, 1); });
  const MatrixUnit* asynchronous_ = Target::named("cuda:sm_90a").units.front();
};

TEST_F(ExitRule, OfNormalise) {
  expect_caught(planted(Reduce{free_, free_}), Phase::Normalise, "outlived");
  const Var length("length");
  const Stmt loop = planted(Parallel{{Var("i")}, {length}, planted(Assume{length > 0})});
  expect_caught(block({planted(Let{length, 3}), loop}), Phase::Normalise, "run-time extent");
}

TEST_F(ExitRule, OfSelect) {
  expect_caught(planted(product(laid_out_, nullptr)), Phase::Select, "has no unit");
  expect_caught(planted(product(free_, asynchronous_)), Phase::Select, "neither a fragment with a layout");
}

TEST_F(ExitRule, OfSchedule) {
  const Stmt await = planted(RingStep{RingStep::Kind::Await, {tile_}, tile_, tile_});
  const auto team = [](const Stmt& body, Team::Role role) { return planted(Team{0, 32, body, 0, role}); };
  expect_caught(team(await, Team::Role::Producer), Phase::Schedule, "wrong team");
  expect_caught(await.with(&RingStep::kind, RingStep::Kind::Acquire), Phase::Schedule, "wrong team");
  const Stmt producer = team(planted(Barrier{}), Team::Role::Producer);
  expect_caught(block({producer, producer}), Phase::Schedule, "two producer teams");
  EXPECT_EQ(complaint(team(await, Team::Role::Consumer), Phase::Schedule), "");
}

TEST_F(ExitRule, OfLayouts) {
  expect_caught(copy_whole(tile_, laid_out_, {}), Phase::Layouts, "outlived");
  expect_caught(as_parallel(copy_whole(tile_, laid_out_, {})), Phase::Layouts, "a Parallel has no layout");
  expect_caught(zeroing({free_, {0, 0}}), Phase::Layouts, "a fragment has no layout");
}

TEST_F(ExitRule, OfOverlap) {
  expect_caught(planted(StagedStore{Var("box"), 1, boolean(true), tile_}), Phase::Overlap, "outlived");
}

TEST_F(ExitRule, OfSynchronise) {
  expect_caught(zeroing({shared_at(-1), {0, 0}}), Phase::Synchronise, "no place");
  expect_caught(zeroing({shared_at(kSharedBytes - 1), {0, 0}}), Phase::Synchronise, "no place");
  expect_caught(planted(product(laid_out_, asynchronous_)), Phase::Synchronise, "no Commit");
}

TEST_F(ExitRule, OfLower) {
  expect_caught(planted(Update{{laid_out_, {0, 0}}, real(1)}), Phase::Lower, "outlived");
  expect_caught(zeroing({tile_, {0, 0}}), Phase::Lower, "not placed");
  expect_caught(zeroing({laid_out_, {0}, true}), Phase::Lower, "a fragment remains");
  expect_caught(planted(Barrier{}), Phase::Lower, "has no number");
  EXPECT_NE(complaint(copy_whole(tile_, free_, {}), Phase::Tasks), "");
}

TEST(HardwareBarriers, TeamsAndTurnsNeverShareOne) {
  const Program program;
  const Target target = Target::named("cuda:sm_90a");
  const Launch launch{.threads = 1024};
  Report report;
  const Context context{program, target, report};
  const Liveness liveness(launch.body);
  EarlyReads early_reads(launch, target);
  const Dependence on_lane = Dependence::on_lane(launch, kLanes);
  BarrierNumbers numbers;
  const auto number = [&](const Barrier& barrier, int warp) {
    const Site site{.team = {warp * kLanes, kLanes}};
    return numbers.number(planted(barrier), {launch, context, site, liveness, early_reads, on_lane})
        .as<Barrier>()
        ->name;
  };
  EXPECT_EQ(number({.owner = Barrier::Owner::Turn, .key = 1}, 0), 14);
  for (int warp = 0; warp < 13; ++warp) EXPECT_EQ(number({}, warp), warp + 1);
  EXPECT_THROW(number({}, 13), UnsupportedError);
}

}  // namespace
}  // namespace tegula
