#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "layout/layout.h"
#include "support/dtype.h"

namespace tegula {

/// One matrix instruction: d (m x n) = a (m x k) @ b (k x n) + d.
struct MatrixUnit {
  /// Which emitter spelling issues it.
  enum class Family : uint8_t {
    MmaSync,
    Wgmma,
    Wmma,
    CooperativeKhr,
    CooperativeNv,
    Simdgroup,
    Matmul2d,
    Wave,
    Tcgen05
  };
  struct Types {
    DType a, b, c;
    bool operator==(const Types&) const = default;
  };
  /// Which thread and slot hold each element of an operand: axis 0 is its rows, axis 1 its columns.
  struct Lanes {
    Digits thread;
    Digits slot;
  };
  struct Operand {
    std::optional<Lanes> registers;  ///< Empty if it cannot come from registers.
    bool shared_k_major = false;     ///< Whether it can be read from a swizzled shared tile whose rows run along K,
    bool shared_mn_major = false;    ///< and from one whose rows run along M or N.
  };
  /// How the unit multiplies each run of a row of `a`, and of a column of `b`, by a factor of its own.
  struct Scaling {
    DType type;  ///< Of a factor.
    int run;     ///< The elements along K that share one.
    /// Who holds each word, which has all the factors of a line, lowest first. Axis 0 counts the lines.
    Lanes a, b;
  };

  Family family;
  std::string name;
  int m, n, k;
  int widest_n;  ///< The instruction exists for every multiple of `n` up to this; its slots then repeat along N.
  int threads;   ///< How many issue it together.
  bool asynchronous = false;
  std::vector<Types> types;
  Operand a, b;
  Lanes c;
  /// It works on MatrixTiles, of which only the device knows which lane holds which element, unless a probe has found
  /// that out: `a.registers` is then set, or `c` is `probed`.
  bool opaque = false;
  bool probed = false;
  /// Its operands come faster straight from global memory than by way of shared memory.
  bool prefers_global = false;
  /// Set if `a` is sparse, so that its own extent is half of `k`: who holds each 16 bits of its `Gemm::pattern`.
  std::optional<Lanes> pattern;
  bool cuts_float32 = false;  ///< It keeps only the first 10 bits of a float32 operand's fraction.
  int parts = 1;  ///< It is issued as this many instructions, each on the next share of the slots of `a` and `b`.
  std::optional<Scaling> scaling;  ///< If the unit's types have 4 bits, `a` and `b` count bytes along K.
  /// It sums in tensor memory, and also takes a fragment `a` from there. One thread issues it, for `m` rows or twice
  /// as many. `threads` is how many move `m` rows to registers and back, and `tensor_layout` says who holds what.
  bool in_tensor_memory = false;
};

/// The axes of a matrix, in a layout's digits.
constexpr int kRow = 0;
constexpr int kColumn = 1;

/// A way to move data besides plain loads and stores.
enum class CopyInstruction : uint8_t {
  Vector,                 ///< 2 to 16 consecutive bytes, aligned to their size.
  Asynchronous,           ///< cp.async: 4, 8 or 16 bytes from global to shared memory.
  MatrixLoad,             ///< ldmatrix: 1, 2 or 4 matrices of eight 16-byte rows, for a warp.
  MatrixLoadTransposed,   ///< ldmatrix.trans, for 16-bit elements.
  MatrixStore,            ///< stmatrix.
  MatrixStoreTransposed,  ///< stmatrix.trans.
  Bulk,                   ///< TMA: a box of a tensor, to or from shared memory.
};

/// The widest CopyInstruction::Vector or Asynchronous.
constexpr int64_t kVectorBytes = 16;
/// The unit in which a Target counts registers.
constexpr int kRegisterBytes = 4;

std::string_view name_of(CopyInstruction instruction);

/// What a device can do. Passes ask about these facts, never about the name.
struct Target {
  enum class Dialect : uint8_t { Cpp, Cuda, Metal, Spirv, Hip };
  struct BulkLimits {
    int rank = 5;
    int64_t box_side = 256;
    int alignment = 16;          ///< Of addresses, strides and the start and length of a box's rows, in bytes.
    int shared_alignment = 128;  ///< Of a box in shared memory.
  };

  /// How shared memory serves a warp.
  struct Banks {
    int count = 32;
    std::vector<int> wide_order;  ///< The turns of each 32 lanes in a load of 16 bytes, unless they go in order.
  };

  /// Where drivers that take SPIR-V differ.
  struct Shaders {
    bool float_atomics = true;    ///< Atomic addition of Float32, in global and shared memory.
    bool exact_division = false;  ///< Float32 quotients and square roots come correctly rounded.
    bool unrolls = true;          ///< Unrolled matrix code runs faster, and compiles in a bearable time.
  };

  /// Speeds and sizes that steer choices; no result relies on them. Unless one says otherwise, each is of one
  /// processor, in its cycles. The defaults were measured on Hopper.
  struct Rates {
    int64_t product_bytes_per_cycle = 4096;  ///< Multiply-adds of the matrix units, times the bytes of an operand.
    int64_t loaded_bytes_per_cycle = 48;     ///< From the last cache.
    int64_t operations_per_cycle = 128;
    int64_t busy_threads = 512;               ///< With fewer, arithmetic waits for its own results.
    int64_t exchanged_bytes_per_cycle = 40;   ///< Of sums that one block hands to another through global memory,
    int64_t exchange_cycles = 600;            ///< the fixed cost of doing so,
    int64_t signal_cycles = 1500;             ///< and the time until the other block sees the flag.
    int64_t resident_blocks = 128;            ///< About how many large blocks the whole device runs at once,
    int64_t cache_bytes = int64_t{32} << 20;  ///< and how much its last cache holds.
    int64_t memory_bytes_per_cycle = 20;      ///< From the device's memory, while every processor draws on it,
    int64_t memory_cycles = 1000;             ///< and how long a load then takes.
    int64_t barrier_cycles = 30;
    int64_t block_start_cycles = 500;
    bool shares_loads = false;  ///< A tile that goes to two blocks of a cluster is read from the last cache once.
  };

  /// Habits of the device's compiler that the code for an asynchronous matrix unit works around.
  struct Quirks {
    /// It can give the registers of a loop-invariant operand to another value inside the loop, in silence.
    bool reuses_invariant_operands = false;
    /// It takes sums that are about to be cleared for dead, and reuses their registers while the unit still writes
    /// them.
    bool reuses_cleared_sums = false;
    /// It does the same to any running sums if a wait holds a trap.
    bool traps_spoil_sums = false;
    /// It moves a wait to the top of its basic block.
    bool hoists_waits = false;
  };

  std::string name;          ///< "cpu", "cuda:sm_80", "cuda:sm_90a".
  std::string architecture;  ///< For the device's compiler: "sm_90a".
  Dialect dialect = Dialect::Cpp;
  /// Whether a block is one task of a host thread, so that the pipeline stops before threads are assigned.
  bool blocks_are_tasks = false;

  int processors = 132;  ///< A guess unless a device is open. It steers choices, and nothing relies on it.
  int warp_size = 32;
  int max_threads = 1024;
  int max_processor_threads = 2048;
  int64_t shared_bytes = 0;            ///< For one block.
  int64_t processor_shared_bytes = 0;  ///< For all blocks of a processor, each of which also costs `reserved`.
  int64_t reserved_shared_bytes = 0;
  int processor_registers = 65536;
  int max_registers = 255;
  static constexpr int kRegisterStep = 8;
  int named_barriers = 16;    ///< The whole block's included.
  bool counts_bytes = false;  ///< A phase barrier can also wait for a number of bytes.

  std::vector<const MatrixUnit*> units;         ///< Best first. Plain FMA comes after them on every target.
  std::vector<const MatrixUnit*> sparse_units;  ///< Best first. Without one, a sparse operand is written out in full.
  std::vector<CopyInstruction> copies;
  /// Whether a GEMM reads operands in global memory where they are, instead of staging them in shared memory.
  bool global_operands = false;
  BulkLimits bulk;
  std::optional<Banks> banks;  ///< Set where the swizzle of an operand should be fitted to them.
  Shaders shaders;
  Rates rates;
  Quirks quirks;
  bool aligns_accesses = true;  ///< An element must lie at a multiple of its size.
  /// The number of threads that trade registers together (setmaxnreg); 0 if they cannot.
  int register_group = 0;
  int atomic_vector_bytes = 0;  ///< The widest atomic addition of floats to global memory; 0 for scalars only.
  bool computes_pairs = false;  ///< One instruction works on two 16-bit floats.
  /// Whether the code tests each index of a tile that is not proved to be inside, and fails the launch.
  bool checks_tiles = false;
  bool has_clusters = false;
  bool overlaps_launches = false;               ///< A launch can start before the one before it has ended.
  std::vector<const MatrixUnit*> scaled_units;  ///< Without one, scaled operands are multiplied out first.
  int max_processor_blocks = 32;
  /// If not 0, the code runs on a GPU of another generation, and uses nothing that this compute capability lacks.
  int stands_in_for = 0;
  int tensor_columns = 0;  ///< Of a processor's tensor memory, which its blocks share out.

  bool has(CopyInstruction instruction) const;
  /// The registers that each thread starts with, when a processor runs this many.
  int registers_on_entry(int64_t threads) const;

  /// Parses a target's full name. Throws Error for an unknown one.
  static Target named(std::string_view name);
  /// The target for `cpu` kernels that name their threads: CUDA text with no special instruction, for host fibers.
  static Target host_fibers();
};

/// `wanted` as `device` can run it: with its limits, rates and schedules, less the instructions that `device` lacks.
Target stand_in(Target wanted, const Target& device);

/// NVIDIA's number for an architecture: 90 for "sm_90a".
int capability_of(std::string_view architecture);
constexpr int kOldestCapability = 75;

}  // namespace tegula
