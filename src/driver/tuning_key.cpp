// The key of a tuning file, which outlives the build.
//
// The fields and numbers of version 1 are written out below, and must never change. Anything later needs no entry: a
// later member adds its label and value to the key only when it is set, so programs that do not use it keep their keys.
// In a statement the label is the member's name. Elsewhere it is the member's rank among the later ones, so add those
// after the others.
#include <algorithm>
#include <array>

#include "driver/key_writer.h"
#include "driver/program_key.h"

namespace tegula {
namespace version_1 {

/// The members that the key has, in its order, and those that version 1 left out of it.
template <class Struct>
auto fields(const Struct&) {
  return std::tuple();
}
template <class Struct>
auto omitted(const Struct&) {
  return std::tuple();
}
auto omitted(const Program& x) { return std::tie(x.may_place_huge); }
// These change no value that a correct program computes.
auto omitted(const BufferNode& x) { return std::tie(x.narrowed, x.loops_around); }
auto omitted(const For& x) { return std::tie(x.span); }
auto omitted(const Barrier& x) { return std::tie(x.key); }
auto omitted(const Launch& x) { return std::tie(x.requirements, x.trades); }

// Version 1 had one node for both kinds of copy. These stand for the members that each now lacks.
constexpr bool kNo = false;
constexpr bool kYes = true;
constexpr int kZero = 0;

#define FROZEN(Struct, ...) \
  auto fields(const Struct& x) { return std::tie(__VA_ARGS__); }
// clang-format off
FROZEN(Program, x.name, x.parameters, x.symbols, x.workspaces, x.launches, x.options, x.assumptions)
FROZEN(Parameter, x.tensor, x.scalar)
FROZEN(Options, x.fast_math, x.allow_teams, x.allow_bulk_copies, x.allow_asynchronous_units, x.allow_split_sums)
FROZEN(Assumption, x.value, x.least, x.most, x.multiple_of)
FROZEN(Launch, x.blocks, x.grid, x.threads, x.thread, x.body, x.order, x.blocks_per_processor, x.warp, x.lane,
       x.launched, x.persistent, x.workspaces, x.shared_bytes)
FROZEN(Launch::Order, x.panel, x.by_columns)

FROZEN(ExprNode, x.op, x.type, x.operands, x.integer, x.real, x.function, x.buffer, x.name, x.table, x.hash,
       x.size, x.reads_memory)
FROZEN(BufferNode, x.name, x.type, x.scope, x.shape, x.strides, x.base, x.outside, x.may_overlap, x.at_address,
       x.alignment, x.small, x.order, x.placement, x.offset, x.arrivals, x.in_ring, x.layout, x.partial,
       x.tiles, x.id)
FROZEN(IndexMap, x.axes, x.offset, x.size)
FROZEN(Placement, x.swizzle_bytes, x.padding_bytes)
FROZEN(MatrixTiles, x.role, x.m, x.n, x.k, x.column_major, x.unit)
FROZEN(Digit, x.extent, x.axis, x.stride)
FROZEN(Element, x.buffer, x.indices, x.placed)
FROZEN(Region, x.buffer, x.starts, x.extents)

FROZEN(Block, x.body)
FROZEN(Let, x.variable, x.value)
FROZEN(Allocate, x.buffer, x.address)
FROZEN(Store, x.to, x.value)
FROZEN(If, x.condition, x.then, x.otherwise)
FROZEN(For, x.variable, x.extent, x.body, x.kind, x.unroll, x.stages)
FROZEN(While, x.condition, x.body)
FROZEN(Jump, x.breaks)
FROZEN(Atomic, x.kind, x.at, x.value, x.previous, x.order)
FROZEN(Shuffle, x.kind, x.result, x.value, x.lane, x.width)
FROZEN(Print, x.pieces, x.values)
FROZEN(Assert, x.condition, x.message)
FROZEN(Assume, x.condition)
FROZEN(Parallel, x.axes, x.extents, x.body, x.layout, x.annotated, x.coalesced_width, x.asynchronous)
FROZEN(Copy, x.from, x.to, x.layout, x.coalesced_width, x.allow_bulk, x.eviction, kNo, kNo)
FROZEN(BulkCopy, x.from, x.to, kNo, kZero, kYes, x.eviction, kYes, x.barrier)
FROZEN(Fill, x.to, x.value)
FROZEN(Gemm, x.a, x.b, x.c, x.transpose_a, x.transpose_b, x.clear, x.policy, x.user_waits, x.unit, x.groups_m,
       x.groups_n)
FROZEN(Reduce, x.from, x.to, x.axis, x.combiner, x.absolute, x.clear)
FROZEN(Scan, x.from, x.to, x.axis, x.combiner, x.reverse)
FROZEN(Update, x.to, x.value, x.combiner)
FROZEN(Combine, x.buffer, x.combiner)
FROZEN(Team, x.first, x.count, x.body, x.registers)
FROZEN(Barrier, x.span, x.name, x.threads, x.waits)
FROZEN(Arrive, x.barrier, x.bytes, x.counts)
FROZEN(AwaitPhase, x.barrier, x.parity)
FROZEN(Commit, x.queue)
FROZEN(Wait, x.queue, x.pending, x.reads, x.writes)
FROZEN(Fence, x.kind, x.registers)
FROZEN(MatrixFill, x.tile, x.value)
FROZEN(MatrixLoad, x.tile, x.start, x.stride, x.column_major)
FROZEN(MatrixStore, x.tile, x.start, x.stride, x.column_major)
FROZEN(MatrixMultiply, x.unit, x.n, x.a, x.b, x.c, x.accumulate, x.addend)
FROZEN(MatrixMultiply::Operand, x.start, x.k_major, x.leading_bytes, x.stride_bytes)
// clang-format on
#undef FROZEN

// Each enumerator's number is its place in these lists. A later one is written by name.
constexpr auto numbered(DType) {
  using enum DType;
  return std::array{Bool,   Int4,       Int8,       Int16,      Int32,      Int64,   UInt8,    UInt16,  UInt32,
                    UInt64, Float4E2M1, Float8E4M3, Float8E5M2, Float8E8M0, Float16, BFloat16, Float32, Float64};
}

constexpr auto numbered(Op) {
  using enum Op;
  return std::array{Integer,     Real,      Variable,   Load,   Table,       Cast,        Reinterpret,
                    Add,         Subtract,  Multiply,   Divide, FloorDivide, FloorModulo, TruncDivide,
                    TruncModulo, Min,       Max,        Negate, BitAnd,      BitOr,       BitXor,
                    BitNot,      ShiftLeft, ShiftRight, Equal,  NotEqual,    Less,        LessEqual,
                    And,         Or,        Not,        Select, Call};
}

constexpr auto numbered(Function) {
  using enum Function;
  return std::array{Abs,
                    Exp,
                    Exp2,
                    Exp10,
                    Log,
                    Log2,
                    Log10,
                    Log1p,
                    Sqrt,
                    Rsqrt,
                    Sin,
                    Cos,
                    Tan,
                    Tanh,
                    Erf,
                    Floor,
                    Ceil,
                    Trunc,
                    Round,
                    Pow,
                    Fmod,
                    CopySign,
                    IsNan,
                    IsInf,
                    IsFinite,
                    Asin,
                    Acos,
                    Atan,
                    Atan2,
                    Sinh,
                    Cosh,
                    Asinh,
                    Acosh,
                    Atanh,
                    Hypot,
                    Ldexp,
                    PopCount,
                    CountLeadingZeros,
                    ExactAdd,
                    ExactSubtract,
                    ExactMultiply,
                    ExactDivide,
                    ExactFma,
                    ExactSqrt,
                    FastExp2,
                    FastLog2,
                    FastReciprocal,
                    FastSqrt,
                    FastRsqrt,
                    FastSin,
                    FastCos,
                    Elect};
}

// The other enumerators have no names at run time, and are written as their values. A later one goes at the end.
template <class... Enumerators>
constexpr bool count_up(Enumerators... enumerators) {
  int next = 0;
  return ((static_cast<int>(enumerators) == next++) && ...);
}
static_assert(count_up(Scope::Global, Scope::Shared, Scope::Fragment, Scope::Local));
static_assert(count_up(MatrixTiles::Role::Left, MatrixTiles::Role::Right, MatrixTiles::Role::Accumulator));
static_assert(count_up(For::Kind::Serial, For::Kind::Vectorized, For::Kind::Independent, For::Kind::Blocks));
static_assert(count_up(Combiner::Add, Combiner::Max, Combiner::Min, Combiner::MaxNan, Combiner::MinNan,
                       Combiner::BitAnd, Combiner::BitOr, Combiner::BitXor));
static_assert(count_up(MemoryOrder::Relaxed, MemoryOrder::Acquire, MemoryOrder::Release, MemoryOrder::AcquireRelease,
                       MemoryOrder::Sequential));
static_assert(count_up(Atomic::Kind::Add, Atomic::Kind::Max, Atomic::Kind::Min, Atomic::Kind::BitAnd,
                       Atomic::Kind::BitOr, Atomic::Kind::Load, Atomic::Kind::Store));
static_assert(count_up(Shuffle::Kind::Xor, Shuffle::Kind::Up, Shuffle::Kind::Down, Shuffle::Kind::Index,
                       Shuffle::Kind::Ballot));
static_assert(count_up(Eviction::Normal, Eviction::First, Eviction::Last));
static_assert(count_up(WarpPolicy::Square, WarpPolicy::FullRow, WarpPolicy::FullColumn));
static_assert(count_up(Barrier::Span::Warp, Barrier::Span::Team, Barrier::Span::Grid));
static_assert(count_up(Queue::Loads, Queue::Matrix, Queue::Stores));
static_assert(count_up(Fence::Kind::AsyncProxy, Fence::Kind::Matrix));

}  // namespace version_1

namespace {

class TuningKey : public KeyWriter<TuningKey> {
 public:
  using KeyWriter::write;
  using KeyWriter::write_statement;

  void write_statement(const BulkCopy& copy) { put(Copy::kName, copy); }
  void write(const SourceLocation&) {}
  /// Only passes choose a unit.
  void write(const MatrixUnit*) { put(false); }
  void write(DType type) { write_numbered(type); }
  void write(Op op) { write_numbered(op); }
  void write(Function function) { write_numbered(function); }

  template <class Struct>
  void write_members(const Struct& value) {
    put(version_1::fields(value));
    const auto frozen = std::tuple_cat(version_1::fields(value), version_1::omitted(value));
    static const Struct kUnset{};
    const auto members = members_of(value);
    const auto unset = members_of(kUnset);
    int rank = 0;
    const auto write_if_later = [&](size_t index, const auto& member, const auto& usual) {
      if (std::apply([&](const auto&... old) { return ((static_cast<const void*>(&old) == &member) || ...); }, frozen))
        return;
      if constexpr (std::is_same_v<decltype(member), const SourceLocation&>) return;
      const std::string label = label_of<Struct>(index, rank++);
      if (TuningKey().key_of(member) != TuningKey().key_of(usual)) put(label, member);
    };
    [&]<size_t... Index>(std::index_sequence<Index...>) {
      (write_if_later(Index, std::get<Index>(members), std::get<Index>(unset)), ...);
    }
    (std::make_index_sequence<std::tuple_size_v<decltype(members)>>());
  }

 private:
  template <class Enumeration>
  void write_numbered(Enumeration value) {
    const auto known = version_1::numbered(value);
    const auto found = std::ranges::find(known, value);
    if (found == known.end()) return put(uint8_t{UINT8_MAX}, name_of(value));
    put(static_cast<uint8_t>(found - known.begin()));
  }

  template <class Struct>
  static std::string label_of(size_t index, int rank) {
    if constexpr (HasFields<Struct>) {
      std::string_view names = Struct::kFieldNames;
      while (index-- > 0) names.remove_prefix(names.find(' ') + 1);
      return std::string(names.substr(0, names.find(',')));
    } else {
      return std::to_string(rank);
    }
  }
};

}  // namespace

std::string tuning_key_of(const Program& program) { return TuningKey().key_of(program); }

}  // namespace tegula
