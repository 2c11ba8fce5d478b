// The statements, from the builder to the emitters. Each is a plain struct; walking, rewriting and printing all come
// from TEGULA_FIELDS, so none can miss a member.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ir/buffer.h"

#define TEGULA_FIELDS(Type, ...)                           \
  static constexpr const char* kName = #Type;              \
  static constexpr const char* kFieldNames = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }          \
  auto fields() const { return std::tie(__VA_ARGS__); }

namespace tegula {

enum class CopyInstruction : uint8_t;

/// The threads of the language's warp. `fit_warps` maps it onto a device whose warps have another width.
constexpr int kLanes = 32;

template <class... Nodes>
struct NodeList {
  /// A node's place in the list. One that is not listed does not compile.
  template <class Node>
  static constexpr uint8_t kNumber = [] {
    static_assert((std::is_same_v<Node, Nodes> || ...), "add the node to StatementNodes");
    uint8_t number = 1;
    (void)((std::is_same_v<Node, Nodes> || (++number, false)) || ...);
    return number;
  }();
};

/// Every kind of statement. Each also needs its traits (`ir/traits.cpp`) and its accesses (`analysis/effects.cpp`).
using StatementNodes = NodeList<
    // clang-format off
    struct Block, struct Let, struct Allocate, struct Store, struct If, struct For, struct While, struct Jump,
    struct Atomic, struct Shuffle, struct Print, struct Assert, struct Assume, struct Foreign,
    struct Parallel, struct Copy, struct BulkCopy, struct Fill, struct Gemm, struct Reduce, struct Scan, struct Update,
    struct Combine, struct StagedStore,
    struct Team, struct Barrier, struct Arrive, struct AwaitPhase, struct Commit, struct Wait, struct Fence,
    struct RingStep, struct GridDependency, struct ClusterStep, struct Send,
    struct Move, struct BulkMove, struct MatrixFill, struct MatrixLoad, struct MatrixStore, struct MatrixMultiply,
    struct TensorCopy, struct TensorSpread, struct TensorMove, struct FreeTensors>;
// clang-format on

/// An immutable statement with its source location. Null does nothing.
class Stmt {
 public:
  Stmt() = default;
  template <class Node>
  Stmt(Node node, SourceLocation where)
      : node_(std::make_shared<const Node>(std::move(node))),
        kind_(StatementNodes::kNumber<Node>),
        where_(std::move(where)) {}

  explicit operator bool() const { return node_ != nullptr; }
  const SourceLocation& where() const { return where_; }
  /// The node's address, which identifies the statement.
  const void* id() const { return node_.get(); }

  template <class Node>
  const Node* as() const {
    return kind_ == StatementNodes::kNumber<Node> ? static_cast<const Node*>(node_.get()) : nullptr;
  }
  template <class... Nodes>
  bool is() const {
    return (as<Nodes>() || ...);
  }
  /// This statement, which must be a Node, with one field changed.
  template <class Node, class Field, class Value>
  Stmt with(Field Node::*field, Value value) const {
    Node copy = *as<Node>();
    copy.*field = std::move(value);
    return {std::move(copy), where_};
  }

 private:
  std::shared_ptr<const void> node_;
  uint8_t kind_ = 0;
  SourceLocation where_;
};

using Stmts = std::vector<Stmt>;

// ---- Control flow and scalars. Outside a Parallel, every thread of the team runs these.

/// Made by `block`, so it has two or more statements, none of them null or a Block.
struct Block {
  Stmts body;
  TEGULA_FIELDS(Block, body)
};

/// Binds a snapshot, visible to the end of the enclosing Block.
struct Let {
  Var variable;
  Expr value;
  TEGULA_FIELDS(Let, variable, value)
};

/// Makes a Local buffer with undefined contents, or puts a Global one at `address` (a UInt64). Scoped as Let.
struct Allocate {
  Buffer buffer;
  Expr address;
  TEGULA_FIELDS(Allocate, buffer, address)
};

/// `value` has the buffer's type.
struct Store {
  Element to;
  Expr value;
  TEGULA_FIELDS(Store, to, value)
};

struct If {
  Expr condition;
  Stmt then;
  Stmt otherwise;
  TEGULA_FIELDS(If, condition, then, otherwise)
};

/// Runs `variable` from 0 up to `extent`, which reads no memory and may be negative.
struct For {
  enum class Kind : uint8_t {
    Serial,
    Vectorized,   ///< Serial, with a hint to use vector accesses.
    Independent,  ///< No iteration touches what another writes, Local buffers aside.
    Blocks,       ///< Each iteration is another block of the user's grid.
  };
  static constexpr int kUnrollFully = -1;

  Var variable;
  Expr extent;
  Stmt body;
  Kind kind = Kind::Serial;
  int unroll = 0;             ///< A hint: a factor or kUnrollFully; 0 leaves it to the device's compiler.
  int stages = 0;             ///< A hint: how many copies of each loaded tile to keep in flight.
  bool asynchronous = false;  ///< Vectorized only: its copies from global to shared memory may join Queue::Loads.
  /// The user's start, stop and step, if working `extent` out of them may overflow. `count_spans` takes them away.
  Exprs span;
  TEGULA_FIELDS(For, variable, extent, body, kind, unroll, stages, asynchronous, span)
};

struct While {
  Expr condition;
  Stmt body;
  TEGULA_FIELDS(While, condition, body)
};

/// Break or continue, of the innermost For or While. It never crosses a Parallel or a Team.
struct Jump {
  bool breaks = true;
  TEGULA_FIELDS(Jump, breaks)
};

/// The ways to combine two values. MaxNan and MinNan give NaN if either is; Max and Min skip it.
enum class Combiner : uint8_t { Add, Max, Min, MaxNan, MinNan, BitAnd, BitOr, BitXor };
Expr combine(Combiner combiner, const Expr& a, const Expr& b);
Expr identity(Combiner combiner, DType type);

enum class MemoryOrder : uint8_t { Relaxed, Acquire, Release, AcquireRelease, Sequential };

/// One atomic access to global or shared memory.
struct Atomic {
  enum class Kind : uint8_t { Add, Max, Min, BitAnd, BitOr, Load, Store };

  Kind kind;
  Element at;
  Expr value;    ///< Of the buffer's type; null for Load.
  Var previous;  ///< Optional. Bound, as by Let, to the old value; to zero outside the tensor.
  MemoryOrder order = MemoryOrder::Relaxed;
  TEGULA_FIELDS(Atomic, kind, at, value, previous, order)
};
/// What an atomic leaves in an element that held `old`.
Expr updated(Atomic::Kind kind, const Expr& old, const Expr& operand);

/// Binds `result`, as by Let, to the `value` of another lane. Every lane of the warp runs it.
struct Shuffle {
  /// A Ballot gives a UInt32, with a bit for each lane whose Bool `value` is true, or whose UInt32 equals this one's.
  enum class Kind : uint8_t { Xor, Up, Down, Index, Ballot };

  Kind kind;
  Var result;
  Expr value;
  Expr lane;
  int width = kLanes;
  /// Only some lanes may get here, until `gather_lanes` brings the others. Those then vote false.
  bool partial = false;
  TEGULA_FIELDS(Shuffle, kind, result, value, lane, width, partial)
};

/// Prints one line: pieces[0], values[0], pieces[1], ... The pieces are the user's text, one more than the values.
struct Print {
  std::vector<std::string> pieces;
  Exprs values;
  TEGULA_FIELDS(Print, pieces, values)
};

/// Fails the launch with the user's `message` unless `condition` holds.
struct Assert {
  Expr condition;
  std::string message;
  TEGULA_FIELDS(Assert, condition, message)
};

/// The user's promise that `condition` holds to the end of the enclosing Block. Emits nothing.
struct Assume {
  Expr condition;
  TEGULA_FIELDS(Assume, condition)
};

/// Calls a function that Program::sources or the target's own language defines. It touches only what its pointers name.
struct Foreign {
  /// A scalar, or a pointer through which any element of the buffer may be reached, in the order that the user knows.
  struct Argument {
    Expr value;
    std::optional<Element> start;  ///< Not in a fragment.
    bool writes = false;
    TEGULA_FIELDS(Argument, value, start, writes)
  };

  std::string symbol;  ///< A C++ name, perhaps with namespaces and template arguments.
  std::vector<Argument> arguments;
  std::optional<Element> result;  ///< A variable that takes what the function returns.
  TEGULA_FIELDS(Foreign, symbol, arguments, result)

  /// Whether other threads may see what it does: it is given memory that they share, or has no other purpose.
  bool reaches_out() const;
};

// ---- Tile operations. The team runs each together, with arguments that its threads agree on.

/// Runs each iteration once, on some thread, in no order. Holds no tile operation, Team, Barrier or other Parallel.
struct Parallel {
  std::vector<Var> axes;
  Exprs extents;  ///< Read no memory. Constant if there is a layout.
  Stmt body;
  /// Which thread runs which iteration; its shape is `extents`. The user's counts threads from the first of the team,
  /// and inference, which fills in the rest, makes them all count from the first of the block.
  std::optional<Layout> layout;
  bool annotated = false;     ///< The layout is the user's.
  int coalesced_width = 0;    ///< A hint.
  bool asynchronous = false;  ///< Its copies from global to shared memory may join Queue::Loads.
  TEGULA_FIELDS(Parallel, axes, extents, body, layout, annotated, coalesced_width, asynchronous)
};

enum class Eviction : uint8_t { Normal, First, Last };

/// Copies a region, converting its elements. The two have equal `squeezed()` extents.
struct Copy {
  Region from;
  Region to;
  std::optional<Layout> layout;  ///< The user's, as in Parallel; its shape is the squeezed extents.
  int coalesced_width = 0;       ///< A hint, as are the next two.
  bool allow_bulk = true;
  Eviction eviction = Eviction::Normal;
  TEGULA_FIELDS(Copy, from, to, layout, coalesced_width, allow_bulk, eviction)
};

/// Starts a copy between global and shared memory that nothing waits for. A load holds the phase of `barrier` open
/// until it lands; a store, which has no barrier, joins Queue::Stores.
struct BulkCopy {
  Region from;
  Region to;
  Eviction eviction = Eviction::Normal;
  std::optional<Element> barrier;
  bool is_expected = false;  ///< An Arrive has told the barrier of its bytes, which it would otherwise do itself.
  /// If not 0, the blocks whose ranks are its bits all run this same load, so that the first can make it for them.
  int receivers = 0;

  bool paired = false;  ///< Both blocks of a pair run this load, and its bytes count on the first one's barrier.
  /// The copy that moves the same elements and finishes at once.
  Copy plain() const { return {.from = from, .to = to, .eviction = eviction}; }
  TEGULA_FIELDS(BulkCopy, from, to, eviction, barrier, is_expected, receivers, paired)
};

/// `value` has the buffer's type and reads no memory.
struct Fill {
  Region to;
  Expr value;
  TEGULA_FIELDS(Fill, to, value)
};

enum class WarpPolicy : uint8_t { Square, FullRow, FullColumn };

/// c += op(a) @ op(b). Each matrix is the last two axes of its region, whose other extents are 1.
struct Gemm {
  /// A factor for each `run` elements along K, in each row of `a` or column of `b`.
  struct Scales {
    Region codes;                    ///< (M or N, ...). An element holds one factor in each of its bytes, lowest first.
    DType type = DType::Float8E8M0;  ///< Of a factor, whose sign is ignored.
    int64_t run = 0;
    /// Element k takes factor `(start + k) / run` of its line, modulo the number that a line has.
    Expr start;
    bool interleaved = false;  ///< The elements lie column by column, and in a column row r is next to row r + 32.
    TEGULA_FIELDS(Scales, codes, type, run, start, interleaved)
  };

  Region a, b, c;
  bool transpose_a = false;  ///< a is (K, M).
  bool transpose_b = false;  ///< b is (N, K).
  Expr clear;                ///< A Bool. If true, the old c is not read.
  WarpPolicy policy = WarpPolicy::Square;
  bool user_waits = false;  ///< It joins Queue::Matrix, and the program has the Wait.
  /// Chosen by `select_units`: the instruction, and the grid of its issuing groups over c.
  const MatrixUnit* unit = nullptr;
  int groups_m = 1, groups_n = 1;
  /// Set if `a` is sparse, and holds only half of each row: two of each four elements, or one of two floats. These
  /// integers are (M, ...), with four bits for each such group, lowest first. The bits are two positions in the group,
  /// counted in its quarters. `select_units` leaves a whole fragment of UInt16.
  std::optional<Region> pattern;
  bool transpose_pattern = false;
  /// None, or those of `a` and `b`. `select_units` leaves whole fragments, with a UInt32 for each line and instruction.
  std::vector<Scales> scales;
  bool packed = false;     ///< `a` and `b` are bytes, each with two Float4E2M1 that are neighbours along K.
  bool signalled = false;  ///< It may run on until an Arrive that is `after_products`, and joins no queue.
  /// It runs in this block and the one whose rank differs in the lowest bit. Each has half the columns of `b`.
  bool paired = false;

  int64_t m() const { return c.extents.end()[-2]; }
  int64_t n() const { return c.extents.back(); }
  int64_t k() const { return a.extents.end()[transpose_a ? -2 : -1] * (pattern || packed ? 2 : 1); }
  /// The columns of a sparse `a` that four bits of its pattern describe.
  int sparse_group() const { return bits_of(a.buffer->type) == 32 ? 2 : 4; }
  TEGULA_FIELDS(Gemm, a, b, c, transpose_a, transpose_b, clear, policy, user_waits, unit, groups_m, groups_n, pattern,
                transpose_pattern, scales, packed, signalled, paired)
};

/// Copies a matrix in tensor memory to a whole fragment of its type that has a `tensor_layout`, or the other way.
struct TensorCopy {
  Region tile;
  Buffer fragment;
  bool stores = false;
  TEGULA_FIELDS(TensorCopy, tile, fragment, stores)
};

/// Starts to copy 128 words of scales from shared memory, four to each lane of every quarter of tensor memory. One
/// thread does so for the team, in order with its products.
struct TensorSpread {
  Element from;
  Element to;
  TEGULA_FIELDS(TensorSpread, from, to)
};

/// Folds `axis` of `from` into `to`, in `to`'s type. `to` has the other elements of `from`, in row-major order.
/// Both are fragments or shared.
struct Reduce {
  Buffer from;
  Buffer to;
  int axis = 0;
  Combiner combiner = Combiner::Add;
  bool absolute = false;  ///< Of absolute values.
  bool clear = true;      ///< If false, the old value of `to` takes part.
  TEGULA_FIELDS(Reduce, from, to, axis, combiner, absolute, clear)
};

/// An inclusive scan in `to`'s type, along `axis` of the regions' equal squeezed extents. May be in place.
struct Scan {
  Region from;
  Region to;
  int axis = 0;
  Combiner combiner = Combiner::Add;
  bool reverse = false;
  TEGULA_FIELDS(Scan, from, to, axis, combiner, reverse)
};

/// Inside a Parallel: folds `value` into an element of a partial fragment. Many iterations may name one element.
struct Update {
  Element to;
  Expr value;
  Combiner combiner = Combiner::Add;
  TEGULA_FIELDS(Update, to, value, combiner)
};

/// Folds together the partial results of each element of a partial fragment.
struct Combine {
  Buffer buffer;
  Combiner combiner = Combiner::Add;
  TEGULA_FIELDS(Combine, buffer, combiner)
};

/// Sends a tile to global memory in boxes. For each `box` that is `due`, every warp runs `compute`, a Parallel that
/// writes its part of a slot of `staging`, and then one of its lanes runs `send`, which starts the bulk store of that.
struct StagedStore {
  Var box;
  int64_t boxes = 0;
  Expr due;
  Buffer staging;  ///< Its first axis counts the slots.
  Stmt compute;
  Stmt send;
  TEGULA_FIELDS(StagedStore, box, boxes, due, staging, compute, send)
};

// ---- Teams and synchronisation.

/// Only threads `first` to `first + count - 1` of the block run `body`; its tile operations and barriers span them.
struct Team {
  /// `form_teams` makes a launch's whole body one producer team, which fills rings, and one team of consumers. An
  /// issuer is a warp of the producer team that starts the consumers' products.
  enum class Role : uint8_t { Plain, Producer, Consumer, Issuer };

  int first = 0;
  int count = 0;
  Stmt body;
  int registers = 0;  ///< If set, the team's threads first give up or take registers until each has this many.
  Role role = Role::Plain;
  TEGULA_FIELDS(Team, first, count, body, registers, role)
};

/// Waits for other threads, and orders their earlier accesses to shared and global memory before later ones.
struct Barrier {
  enum class Span : uint8_t { Warp, Team, Grid };
  /// Who meets at a barrier of Span::Team. Lowering gives each owner and key a hardware barrier.
  enum class Owner : uint8_t {
    Team,  ///< The team around it. It has no key.
    Turn,  ///< The group of consumers whose number is the key, and the group that passes it the turn.
    User,  ///< Any `threads` threads, in whole warps, that name the key. It is no tile operation.
  };

  Span span = Span::Team;
  int name = 0;       ///< Set by lowering: the hardware barrier. 0 is the whole block's.
  int threads = 0;    ///< How many meet there; set by lowering if a team owns it.
  bool waits = true;  ///< If false, the threads are counted and go on.
  Owner owner = Owner::Team;
  int key = 0;
  TEGULA_FIELDS(Barrier, span, name, threads, waits, owner, key)
};

/// Each thread that runs it arrives on a phase barrier, having first told it to expect `bytes` more of bulk copies.
struct Arrive {
  Element barrier;
  int64_t bytes = 0;
  bool counts = true;        ///< If false, it only adds the bytes. Negative bytes are those that have landed.
  bool after_loads = false;  ///< The thread goes on, and is counted once all its work in Queue::Loads so far is done.
  Expr block;                ///< If set, the barrier is that of the block with this rank in the cluster.
  /// The team goes on, and counts as one arrival once the products that it has started so far are done.
  bool after_products = false;
  bool paired = false;  ///< With that: it arrives in both blocks of a pair.
  TEGULA_FIELDS(Arrive, barrier, bytes, counts, after_loads, block, after_products, paired)
};

/// Returns once the barrier's phase of this parity (Int32) is complete. On a fresh barrier, parity 1 passes at once.
struct AwaitPhase {
  Element barrier;
  Expr parity;
  bool repeats_await = false;  ///< It waits again for the slot of a ring that this thread has already awaited.
  TEGULA_FIELDS(AwaitPhase, barrier, parity, repeats_await)
};

/// Each thread has one of each; work joins it in groups, which retire in order.
enum class Queue : uint8_t {
  Loads,   ///< CopyInstruction::Asynchronous.
  Matrix,  ///< Asynchronous matrix units.
  Stores,  ///< Bulk stores. One has retired when it has read its shared memory.
};

/// Closes the current group, even if it is empty.
struct Commit {
  Queue queue;
  TEGULA_FIELDS(Commit, queue)
};

/// Returns once at most `pending` groups are unfinished.
struct Wait {
  Queue queue;
  int pending = 0;
  /// What the retiring work reads and writes. Emitters keep uses of the Local ones from moving above the wait.
  std::vector<Buffer> reads, writes;
  TEGULA_FIELDS(Wait, queue, pending, reads, writes)
};

struct Fence {
  enum class Kind : uint8_t {
    AsyncProxy,  ///< Orders this thread's plain accesses to shared memory before those of bulk copies and matrix units.
    Matrix,      ///< Orders accesses to `registers` (Local) before the asynchronous matrix instructions that follow.
    TensorLoads,   ///< Waits until the warp's loads from tensor memory have filled `registers`.
    TensorStores,  ///< Waits for the warp's stores to tensor memory.
    BeforeSync,    ///< Orders this thread's finished accesses to tensor memory before the barriers that follow.
    AfterSync,     ///< Orders its later ones after the barriers that it has passed.
  };

  Kind kind;
  std::vector<Buffer> registers;
  TEGULA_FIELDS(Fence, kind, registers)
};

/// One step in the protocol of a ring: shared buffers with several slots, which a producer team fills and a consumer
/// team reads. Each step goes through the slots in order with a running count of its own.
struct RingStep {
  enum class Kind : uint8_t {
    Acquire,  ///< The producer waits until the next slot is free, and announces the bytes that will fill it.
    Await,    ///< The consumers wait until the next slot is full.
    Release,  ///< The consumers have finished with their oldest slot.
  };

  Kind kind;
  std::vector<Buffer> tiles;
  Buffer barriers;              ///< Each slot's "full" barrier, then each slot's "free" barrier.
  Buffer cursor;                ///< Local: the slot that this step last took, and its parity.
  bool after_products = false;  ///< A Release by an issuer, which takes effect as that kind of Arrive does.
  TEGULA_FIELDS(RingStep, kind, tiles, barriers, cursor, after_products)
};

// ---- Other launches, and the other blocks of a cluster.

/// Lets a launch start before the one before it in its stream has ended.
struct GridDependency {
  enum class Kind : uint8_t {
    Wait,     ///< Returns once the launch before has ended, and its writes are visible.
    Trigger,  ///< The next launch may start, once every block has said so or ended.
  };

  Kind kind;
  TEGULA_FIELDS(GridDependency, kind)
};

/// One half of the barrier at which all threads of a cluster meet.
struct ClusterStep {
  enum class Kind : uint8_t {
    Arrive,
    ArriveRelaxed,  ///< It orders none of the thread's accesses.
    Wait,
  };

  Kind kind;
  TEGULA_FIELDS(ClusterStep, kind)
};

/// A Store to the shared memory of the block that has the rank `block` (Int32) in this one's cluster.
struct Send {
  Element to;
  Expr value;
  Expr block;
  TEGULA_FIELDS(Send, to, value, block)
};

// ---- Instructions, which lowering makes. Their elements are placed, but for shared ones that the user names.

/// Moves `count` consecutive elements of one type with one instruction.
///
/// Vector: one side is Local. Asynchronous: global to shared, joining Queue::Loads. Matrix loads and stores: the Local
/// side is 4, 8 or 16 bytes, and on the shared side lane l names row l % 8 of matrix l / 8.
struct Move {
  CopyInstruction instruction;
  Element to;
  Element from;
  int count = 1;
  Expr valid;         ///< Loads from global memory only, optional: if false, nothing is read and zeros are written.
  bool adds = false;  ///< Vector only, floats to global memory: adds atomically (relaxed) instead of storing.
  TEGULA_FIELDS(Move, instruction, to, from, count, valid, adds)
};

/// One thread starts the bulk copy of the box of `tensor` that has this corner (Int32) and these extents.
struct BulkMove {
  Buffer tensor;
  Exprs corner;
  Shape box;
  Element shared;  ///< The box's start, before swizzling. The swizzle is that of the buffer's placement.
  std::optional<Element> barrier;  ///< Set for a load, which counts its bytes there. A store joins Queue::Stores.
  Eviction eviction = Eviction::Normal;
  int receivers = 0;    ///< If not 0, a load goes to each block of the cluster whose rank is a bit of this.
  bool adds = false;    ///< A store of Float32 that adds each element atomically (relaxed).
  bool paired = false;  ///< As in BulkCopy.
  TEGULA_FIELDS(BulkMove, tensor, corner, box, shared, barrier, eviction, receivers, adds, paired)
};

/// A warp starts to load 16 lanes of tensor memory into `count` consecutive elements of each thread, or to store them.
/// The index of a placed element of tensor memory is its lane times 2^16, plus its column.
struct TensorMove {
  Element cells;
  Element registers;
  int count = 0;
  bool stores = false;
  bool by_rows = false;  ///< It moves 32 lanes instead, one for each thread.
  TEGULA_FIELDS(TensorMove, cells, registers, count, stores, by_rows)
};

/// The block's first warp gives back the `columns` of tensor memory that it took on entry. `slot` has their address.
struct FreeTensors {
  Element slot;
  int columns = 0;
  bool paired = false;  ///< So are all products of the launch.
  TEGULA_FIELDS(FreeTensors, slot, columns, paired)
};

// ---- Matrix operations, which a warp performs together, with arguments that its threads agree on. A `tile` is a
// placed element of an array of tiles (BufferNode::tiles), and its index counts tiles.

/// `value` has the array's type.
struct MatrixFill {
  Element tile;
  Expr value;
  TEGULA_FIELDS(MatrixFill, tile, value)
};

/// Element (r, c) of the tile is `r * stride + c` elements after `start`, or `c * stride + r` if `column_major`.
/// `start` is global or shared and has the array's type. The tile must lie inside the buffer.
struct MatrixLoad {
  Element tile;
  Element start;
  Expr stride;
  bool column_major = false;
  TEGULA_FIELDS(MatrixLoad, tile, start, stride, column_major)
};

/// The inverse of MatrixLoad.
struct MatrixStore {
  Element tile;
  Element start;
  Expr stride;
  bool column_major = false;
  TEGULA_FIELDS(MatrixStore, tile, start, stride, column_major)
};

/// One instruction of a matrix unit, `n` columns wide: c += a @ b, or c = a @ b unless `accumulate`.
///
/// Either all its elements are tiles, or none is. On tiles, `unit` is null: the arrays name it.
struct MatrixMultiply {
  /// Local: the first of the operand's consecutive slots. Shared: its first element, before swizzling.
  struct Operand {
    Element start;
    bool k_major = true;        ///< Shared only, as are the rest: rows of the tile run along K.
    int64_t leading_bytes = 0;  ///< The descriptor's two strides. Its swizzle is that of the buffer's placement.
    int64_t stride_bytes = 0;
    TEGULA_FIELDS(Operand, start, k_major, leading_bytes, stride_bytes)
  };

  const MatrixUnit* unit = nullptr;
  int n = 0;
  Operand a, b;
  Element c;
  Expr accumulate;                 ///< Always true unless the unit is asynchronous.
  std::optional<Element> addend;   ///< Tiles only: if set, c = a @ b + addend.
  std::optional<Element> pattern;  ///< For a sparse unit: the first of two slots, as in Gemm.
  int k = 0;  ///< Set for the user's own mma.sync of this depth, until `fit_instructions` finds its `unit`.
  std::vector<Element> scales;  ///< For a unit that scales: the word of `a`, and that of `b`.
  int m = 0;                    ///< Set if `c` is in tensor memory: the rows of the instruction, in all its blocks.
  Exprs scale_bytes;            ///< If `scales` are in tensor memory: which byte of each word holds this instruction's.
  TEGULA_FIELDS(MatrixMultiply, unit, n, a, b, c, accumulate, addend, pattern, k, scales, m, scale_bytes)
};

// ---- Construction.

/// The statements in sequence, with Blocks spliced in and nulls dropped.
Stmt block(const Stmts& statements);
/// The inverse of `block`.
Stmts statements_of(const Stmt& stmt);
/// An If, or the side that a constant condition takes.
Stmt when(const Expr& condition, const Stmt& then, const Stmt& otherwise = {});

}  // namespace tegula
