// A GEMM scheduled by hand, with every protocol that the simulator models: persistent blocks, a producer team, a ring
// of phase barriers, and stores through stmatrix and TMA.
#include "runtime/simulator/simulator.h"

#include <gtest/gtest.h>

#include <bit>

#include "runtime/cuda/nvrtc.h"
#include "runtime/simulator/listing.h"
#include "thread_level.h"

namespace tegula {
namespace {

using enum DType;

constexpr int kTiles = 10;
constexpr int kTileRows = 128;
constexpr int kRows = kTiles * kTileRows - 5;
constexpr int kColumns = 64;
constexpr int kStep = 64;
constexpr int kSteps = 3;
constexpr int kDepth = kSteps * kStep - 8;
constexpr int kSlots = 2;

class ScheduledGemm {
 public:
  Artifact artifact() {
    launch_.body = block({at_line(1, Team{0, 256, consumer(), 232}), at_line(2, Team{256, 128, producer(), 40})});
    return emit_launch(launch_, {a_, b_, c_}, target_);
  }

 private:
  Stmt each_tile(const std::function<Stmt(const Expr& round, const Expr& row)>& body) const {
    const Expr first = launch_.blocks.front();
    return repeat("round", (kTiles - first + launch_.launched - 1) / launch_.launched,
                  [&](const Expr& round) { return body(round, (first + round * launch_.launched) * kTileRows); });
  }
  Element full(const Expr& count) const { return placed(barriers_, count % kSlots); }
  Element free(const Expr& count) const { return placed(barriers_, count % kSlots + kSlots); }
  static Stmt elected(const Stmts& body) { return when(call(Function::Elect, {}), block(body)); }

  Stmt producer() const {
    const Stmt loop = each_tile([&](const Expr& round, const Expr& row) {
      return repeat("k", kSteps, [&](const Expr& k) {
        const Expr count = round * kSteps + k;
        const Expr slot = count % kSlots;
        return block({
            at_line(10, AwaitPhase{free(count), count / kSlots % 2 ^ 1}),
            at_line(11, Arrive{full(count), (kTileRows + kColumns) * kStep * 2}),
            at_line(
                12,
                BulkMove{
                    a_, {row, k * kStep}, {kTileRows, kStep}, placed(a_ring_, slot * kTileRows * kStep), full(count)}),
            at_line(
                13,
                BulkMove{b_, {k * kStep, 0}, {kStep, kColumns}, placed(b_ring_, slot * kStep * kColumns), full(count)}),
        });
      });
    });
    return when(equal(launch_.warp, 8), elected({loop}));
  }

  Stmt step(const Expr& count, const Expr& k) const {
    const Expr slot = count % kSlots;
    const auto product = [&](const Expr& part) {
      const Element a = placed(a_ring_, (slot * kTileRows + launch_.warp / 4 * 64) * kStep + part * 16);
      const Element b = placed(b_ring_, (slot * kStep + part * 16) * kColumns);
      return at_line(
          22,
          MatrixMultiply{
              target_.units.front(), kColumns, {a, true, 16, 1024}, {b, false, 16, 1024}, placed(sums_), k + part > 0});
    };
    return block({
        at_line(20, AwaitPhase{full(count), count / kSlots % 2}),
        at_line(21, Fence{Fence::Kind::Matrix, {sums_}}),
        repeat("part", kStep / 16, product, For::kUnrollFully),
        at_line(23, Commit{Queue::Matrix}),
        at_line(24, Wait{Queue::Matrix, 0, {}, {sums_}}),
        when(equal(launch_.warp % 4, 0), elected({at_line(25, Arrive{free(count)})})),
    });
  }

  Stmt epilogue(const Expr& row) const {
    const Buffer packed = make_buffer("packed", BFloat16, Scope::Local, {32});
    const Expr lane = launch_.lane;
    const Expr staging = launch_.warp * 16 * kColumns;
    const auto pack = [&](const Expr& i) {
      return at_line(31, Store{placed(packed, i), cast(BFloat16, load(placed(sums_, i)))});
    };
    const auto stage = [&](const Expr& i) {
      const Element to = placed(staged_, staging + lane % 16 * kColumns + ((i * 2 + lane / 16) ^ lane % 8) * 8);
      return at_line(34, Move{CopyInstruction::MatrixStore, to, placed(packed, i * 8), 8});
    };
    return block({
        at_line(30, Allocate{packed}),
        repeat("i", 32, pack, For::kUnrollFully),
        at_line(32, Wait{Queue::Stores}),
        at_line(33, Barrier{Barrier::Span::Warp}),
        repeat("i", 4, stage, For::kUnrollFully),
        at_line(35, Fence{Fence::Kind::AsyncProxy}),
        at_line(36, Barrier{Barrier::Span::Warp}),
        elected({at_line(37, BulkMove{c_, {row + launch_.warp * 16, 0}, {16, kColumns}, placed(staged_, staging)}),
                 at_line(38, Commit{Queue::Stores})}),
    });
  }

  Stmt consumer() const {
    const Stmt loop = each_tile([&](const Expr& round, const Expr& row) {
      return block({repeat("k", kSteps, [&](const Expr& k) { return step(round * kSteps + k, k); }), epilogue(row)});
    });
    return block({at_line(19, Allocate{sums_}), loop, at_line(39, Wait{Queue::Stores})});
  }

  Target target_ = Target::named("cuda:sm_90a");
  Launch launch_{.blocks = {Var("block")}, .grid = {kTiles}, .threads = 384, .persistent = true};
  Buffer a_ = make_buffer("A", BFloat16, Scope::Global, {kRows, kDepth});
  Buffer b_ = make_buffer("B", BFloat16, Scope::Global, {kDepth, kColumns});
  Buffer c_ = make_buffer("C", BFloat16, Scope::Global, {kRows, kColumns});
  Buffer a_ring_ = add_shared(launch_, "a_ring", BFloat16, {kSlots, kTileRows, kStep}, 128);
  Buffer b_ring_ = add_shared(launch_, "b_ring", BFloat16, {kSlots, kStep, kColumns}, 128);
  Buffer staged_ = add_shared(launch_, "staged", BFloat16, {kTileRows, kColumns}, 128);
  Buffer barriers_ = add_shared(launch_, "barriers", UInt64, {4}, 0, {1, 1, 2, 2});
  Buffer sums_ = make_buffer("sums", Float32, Scope::Local, {32});
};

uint16_t to_bfloat16(int value) { return std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16; }
/// -1, 0 or 1, so that every sum is exact.
int element(int index) { return static_cast<int>(index * 2654435761U >> 20) % 3 - 1; }

/// "right", "wrong", or the simulator's report.
std::string outcome_of(const Artifact& artifact, bool check_faults = true) {
  std::vector<uint16_t> a;
  std::vector<uint16_t> b;
  for (int index = 0; index < kRows * kDepth; index++) a.push_back(to_bfloat16(element(index)));
  for (int index = 0; index < kDepth * kColumns; index++) b.push_back(to_bfloat16(element(~index)));
  std::vector<uint16_t> c(size_t{kRows} * kColumns, 0xffff);
  const uint64_t words[] = {std::bit_cast<uint64_t>(a.data()), std::bit_cast<uint64_t>(b.data()),
                            std::bit_cast<uint64_t>(c.data())};
  try {
    load_simulated(artifact, check_faults)->run({words});
  } catch (const Error& fault) {
    return fault.what();
  }
  for (int index = 0; index < kRows * kColumns; index++) {
    int sum = 0;
    for (int k = 0; k < kDepth; k++) {
      sum += element(index / kColumns * kDepth + k) * element(~(k * kColumns + index % kColumns));
    }
    if (c[index] != to_bfloat16(sum)) return "wrong";
  }
  return "right";
}

/// The GEMM with the call at a line replaced.
Artifact edited(int line, const std::string& replacement) {
  Artifact artifact = ScheduledGemm().artifact();
  const std::string comment = text("// kernel.py:{}\n", line);
  const size_t start = artifact.source.find("  tg::", artifact.source.rfind(comment));
  artifact.source.replace(start, artifact.source.find(';', start) - start, replacement);
  return artifact;
}

TEST(Simulator, RunsAScheduledGemm) {
  EXPECT_EQ(outcome_of(ScheduledGemm().artifact()), "right");
  EXPECT_EQ(outcome_of(ScheduledGemm().artifact(), false), "right");
}

TEST(CudaText, OfAScheduledGemmNeitherSpillsNorSerialises) {
  Report report;
  try {
    cuda::compile_cubin(ScheduledGemm().artifact(), "sm_90a", {"-DTG_WATCHDOG"}, report);
  } catch (const UnsupportedError& missing) {
    GTEST_SKIP() << missing.what();
  }
  EXPECT_EQ(report.launches.front().registers, 168);
  EXPECT_NE(report.compiler_log.find(" 0 bytes stack frame"), std::string::npos) << report.compiler_log;
  EXPECT_EQ(report.compiler_log.find("C75"), std::string::npos) << report.compiler_log;
}

struct Fault {
  int line;
  const char* replacement;
  std::vector<const char*> report;
};

TEST(Simulator, ReportsEachBrokenProtocol) {
  const Fault faults[] = {
      {2, "", {"deadlock", "other warpgroups to give up registers at kernel.py:1"}},
      {10, "", {"kernel.py:12", "race", "a bulk load", "`a_ring`"}},
      {20, "", {"race", "`a_ring`", "kernel.py:22", "kernel.py:12"}},
      {24, "", {"race", "a bulk load", "a matrix product of warpgroup", "kernel.py:22"}},
      {25, "", {"deadlock", "thread 256 of block 0: waiting for a phase of `barriers` (byte 16) at kernel.py:10"}},
      {32, "", {"kernel.py:34", "race", "a bulk store", "`staged`", "kernel.py:37"}},
      {35, "", {"kernel.py:37", "`staged`", "no proxy fence"}},
      {36, "", {"kernel.py:37", "`staged`", "no barrier"}},
      {39, "", {"kernel.py:37", "a bulk store from `staged` is still pending"}},
      {37, "tg::bulk_store(staged + 0, C_map, 0, 4)", {"kernel.py:37", "misaligned", "`C`"}},
  };
  for (const Fault& fault : faults) {
    const std::string outcome = outcome_of(edited(fault.line, fault.replacement));
    for (const char* part : fault.report) {
      EXPECT_NE(outcome.find(part), std::string::npos) << "line " << fault.line << ": " << outcome;
    }
  }
}

TEST(Listing, NamesABufferByTheLineThatMadeIt) {
  const simulator::Listing listing(
      "  const auto tile = tg::shared<int>(0, 64);\n  int new_;\n  if (tg::view<short>(&new_)[2] > 0) {\n", {});
  EXPECT_EQ(listing.name({.origin = 1}), "tile");
  EXPECT_EQ(listing.name({.origin = 2}), "new");
  EXPECT_EQ(listing.name({.origin = 3}), "a view");
}

}  // namespace
}  // namespace tegula
