// Every form of every instruction that the emitter can print, through NVRTC and through the simulator's compiler.
#include <gtest/gtest.h>

#include "runtime/cuda/nvrtc.h"
#include "runtime/simulator/simulator.h"
#include "thread_level.h"

namespace tegula {
namespace {

using enum DType;

class EveryForm : public testing::TestWithParam<const char*> {
 protected:
  template <class Node>
  void add(Node node) {
    body_.push_back(at_line(static_cast<int>(body_.size()) + 1, std::move(node)));
  }
  Buffer tensor(DType type, const Shape& shape = {1024}) {
    return tensors_.emplace_back(make_buffer("tensor", type, Scope::Global, shape));
  }
  Buffer shared(DType type, int swizzle_bytes = 0) { return add_shared(launch_, "tile", type, {512}, swizzle_bytes); }
  Buffer local(DType type, int64_t count) {
    Buffer buffer = make_buffer("registers", type, Scope::Local, {count});
    add(Allocate{buffer});
    return buffer;
  }

  void expect_to_compile() {
    launch_.body = block(body_);
    const Artifact artifact = emit_launch(launch_, tensors_, target_);
    EXPECT_EQ(artifact.source.find("asm", artifact.source.find("__global__")), std::string::npos);
    EXPECT_NE(load_simulated(artifact, true), nullptr);
    Report report;
    try {
      EXPECT_FALSE(cuda::compile_cubin(artifact, target_.architecture, {"-DTG_WATCHDOG"}, report).empty());
    } catch (const UnsupportedError& missing) {
      GTEST_SKIP() << missing.what();
    }
  }

  const Target target_ = Target::named(GetParam());
  Launch launch_{.blocks = {Var("block")}, .grid = {2}};
  std::vector<Buffer> tensors_;
  Stmts body_;
};

TEST_P(EveryForm, OfAtomicsAndShuffles) {
  using Kind = Atomic::Kind;
  int order = 0;
  for (const DType type : {Bool, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Float8E4M3, Float8E5M2,
                           Float8E8M0, Float16, BFloat16, Float32, Float64}) {
    const Element global = placed(tensor(type), launch_.thread);
    for (const Kind kind : {Kind::Add, Kind::Max, Kind::Min, Kind::BitAnd, Kind::BitOr}) {
      if (is_float(type) && kind >= Kind::BitAnd) continue;
      add(Atomic{kind, global, load(global), {}, static_cast<MemoryOrder>(order++ % 5)});
    }
    const Var before("before", type);
    const Var seen("seen", type);
    const Var other("other", type);
    add(Atomic{Kind::Add, placed(shared(type), launch_.lane), load(global), before});
    add(Atomic{Kind::Load, global, {}, seen, MemoryOrder::Acquire});
    add(Shuffle{static_cast<Shuffle::Kind>(order % 4), other, before, 1, 16});
    add(Atomic{Kind::Store, global, other, {}, MemoryOrder::Release});
    add(Print{{"100% ", "\"", ""}, {seen, other}});
  }
  add(Shuffle{Shuffle::Kind::Ballot, Var("votes", UInt32), launch_.warp < 2});
  add(Assert{call(Function::Elect, {}), "a \"message\"\n"});
  expect_to_compile();
}

TEST_P(EveryForm, OfArithmetic) {
  for (const DType type : {Float16, BFloat16, Float32, Float64}) {
    const Element element = placed(tensor(type), launch_.thread);
    const Expr x = load(element);
    add(Store{element, maximum(x * x + x - (x + x) / x, x)});
    for (int index = 0; index < static_cast<int>(Function::Elect); index++) {
      using enum Function;
      const auto function = static_cast<Function>(index);
      if (function == PopCount || function == CountLeadingZeros || (function >= FastExp2 && type != Float32)) continue;
      const bool exact = function >= ExactAdd && function <= ExactSqrt;
      const bool binary = function == Pow || function == Fmod || function == CopySign || function == Atan2 ||
                          function == Hypot || (exact && function != ExactSqrt);
      Exprs operands(function == ExactFma ? 3 : binary ? 2 : 1, x);
      if (exact || function == Ldexp) operands.emplace_back(bits_of(type) < 32 ? 0 : index % 4);
      add(Store{element, cast(type, call(function, operands))});
    }
  }
  for (const DType type : {Int8, UInt64, Float8E4M3, Float8E5M2, Float8E8M0}) {
    for (const Buffer& buffer : {tensor(type), shared(type), local(type, 4)}) {
      const Expr x = load(placed(buffer, 1));
      add(Store{placed(buffer), is_float(type) ? x + x : call(Function::PopCount, {x})});
    }
  }
  expect_to_compile();
}

TEST_P(EveryForm, OfCopiesAndBarriers) {
  using enum CopyInstruction;
  for (const DType type : {Float16, BFloat16, Float32}) {
    const Element global = placed(tensor(type), launch_.thread * 8);
    const Element tile = placed(shared(type));
    const Element registers = placed(local(type, 8));
    for (const int bytes : {4, 8, 16}) {
      const int count = bytes / bytes_of(type);
      add(Move{Asynchronous, tile, global, count});
      add(Move{Asynchronous, tile, global, count, launch_.thread < 5});
      add(Move{Vector, registers, tile, count});
      add(Move{Vector, global, registers, count, {}, true});
      for (const auto load : {MatrixLoad, MatrixLoadTransposed}) add(Move{load, registers, tile, count});
      for (const auto store : {MatrixStore, MatrixStoreTransposed}) {
        if (target_.has(store)) add(Move{store, tile, registers, count});
      }
    }
    add(Move{Vector, global, registers, 2});
  }
  add(Commit{Queue::Loads});
  add(Wait{Queue::Loads, 1});
  for (const auto span : {Barrier::Span::Warp, Barrier::Span::Team, Barrier::Span::Grid}) add(Barrier{span});
  for (const bool waits : {false, true}) add(Barrier{Barrier::Span::Team, 1, 64, waits});
  const Element barrier = placed(add_shared(launch_, "barrier", UInt64, {1}, 0, {128}));
  add(Arrive{barrier});
  add(AwaitPhase{barrier, 0});

  if (target_.has(Bulk)) {
    for (const bool counts : {false, true}) add(Arrive{barrier, 64, counts});
    const Element tile = placed(shared(Float32));
    for (size_t rank = 1; rank <= 5; rank++) {
      const Buffer source = tensor(Float32, Shape(rank, 4));
      for (const Eviction eviction : {Eviction::Normal, Eviction::First, Eviction::Last}) {
        const Exprs corner(rank, launch_.blocks.front());
        add(BulkMove{source, corner, Shape(rank, 4), tile, std::nullopt, eviction});
        add(BulkMove{source, corner, Shape(rank, 4), tile, barrier, eviction});
      }
    }
  }
  expect_to_compile();
}

TEST_P(EveryForm, OfMatrixProducts) {
  std::vector<const MatrixUnit*> units = target_.units;
  units.insert(units.end(), target_.sparse_units.begin(), target_.sparse_units.end());
  for (const MatrixUnit* unit : units) {
    const std::optional<Element> pattern = unit->pattern ? std::optional(placed(local(UInt16, 2))) : std::nullopt;
    for (const MatrixUnit::Types& types : unit->types) {
      const int n = std::min(2 * unit->n, unit->widest_n);
      const Buffer c = local(types.c, unit->m * n / unit->threads);
      std::vector<MatrixMultiply::Operand> lefts{{placed(local(types.a, unit->m * unit->k / unit->threads))}};
      std::vector<MatrixMultiply::Operand> rights;
      if (unit->b.registers) rights.push_back({placed(local(types.b, n * unit->k / unit->threads))});
      if (unit->a.shared_k_major) lefts.push_back({placed(shared(types.a, 32)), true, 16, 256});
      if (unit->a.shared_mn_major) lefts.push_back({placed(shared(types.a, 64)), false, 1024, 512});
      if (unit->b.shared_k_major) rights.push_back({placed(shared(types.b)), true, 256, 128});
      if (unit->b.shared_mn_major) rights.push_back({placed(shared(types.b, 128)), false, 2048, 1024});
      if (unit->asynchronous) add(Fence{Fence::Kind::Matrix, {c}});
      for (const auto& a : lefts) {
        for (const auto& b : rights) add(MatrixMultiply{unit, n, a, b, placed(c), boolean(true), {}, pattern});
      }
      if (unit->asynchronous) {
        add(Commit{Queue::Matrix});
        add(Wait{Queue::Matrix, 0, {lefts.front().start.buffer}, {c}});
      }
      add(Store{placed(tensor(types.c)), load(placed(c))});
    }
  }
  expect_to_compile();
}

INSTANTIATE_TEST_SUITE_P(CudaText, EveryForm, testing::Values("cuda:sm_80", "cuda:sm_90a"));

}  // namespace
}  // namespace tegula
