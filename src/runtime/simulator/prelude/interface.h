// What a simulated kernel and the simulator know of each other. Both compile this text.
#ifndef TEGULA_SIMULATOR_INTERFACE
#define TEGULA_SIMULATOR_INTERFACE

namespace tegula::simulator {

enum class Space : int {
  Global,
  Shared,
  Local,      ///< In a checked kernel, its bytes are followed by a Mark for each.
  Unwatched,  ///< Only its bounds are checked: a tensor that nothing changes, or a plain variable.
};

/// Says whether a byte holds a value that the kernel gave it. Higher marks are described in marks.h.
typedef unsigned char Mark;
constexpr Mark kWritten = 0;
constexpr Mark kUnwritten = 1;

/// A buffer. It is also the form of an entry point's argument, where a scalar is in the low bytes of `base`.
struct Span {
  char* base;
  long long bytes;
  Space space;
  int origin;  ///< The line of kernel text that declares it; for a tensor, -1 less its index in the artifact.
};

/// A byte of a buffer, as a line of kernel text names it.
struct Place {
  Span span;
  long long offset;
  int line;
};

/// AtomicStore and the atomic kinds after it do not race with each other.
enum class Use : int { Read, Write, AtomicStore, AtomicLoad, AtomicUpdate };
/// Which 4-bit halves of each byte an access touches. Code in an exported file may name just one.
enum Halves : int { kLowHalf = 1, kHighHalf = 2, kWholeByte = 3 };
enum class Exchange : int { Xor, Up, Down, Index, Ballot };
enum class Queue : int { Loads, Matrix, Stores };
enum class Position : int { Thread, Block, Blocks };

/// An element type, as a matrix unit sees it.
struct Format {
  int bytes;
  void (*read)(const char* elements, int count, double* values);
  void (*write)(char* element, double value);
};

/// An operand of a matrix instruction: registers, or the fields of a shared-memory descriptor.
struct Operand {
  Place start;
  Format format;
  int swizzle_bytes, leading_bytes, stride_bytes;
  bool k_major;
};

struct Product {
  int m, n, k;
  Operand a, b, c;
  bool accumulate;
};

/// A Product whose `a` holds half of `k`.
struct SparseProduct {
  Product product;
  Place pattern;  ///< One register.
};

/// A matrix descriptor of shared memory, and a place in the buffer that it was made from.
struct Descriptor {
  unsigned long long bits;
  Place origin;
};

enum class TensorKind : int { F16, Tf32, F8f6f4, I8, Mxf8f6f4 };
enum class TensorOrder : int { Loads, Stores, BeforeSync, AfterSync };

/// The operands of a tcgen05.mma.
struct TensorProduct {
  static constexpr int kCodes = 3;
  TensorKind kind;
  int blocks;
  unsigned instruction;
  unsigned sums;
  bool a_is_shared;  ///< If not, the bits of `a` are an address in tensor memory.
  Descriptor a, b;
  bool accumulate;
  unsigned a_scales, b_scales;
  Format formats[kCodes];  ///< The type that each code stands for in this kind.
};

struct Box {
  const void* map;
  int rank;
  int corner[5];  ///< Outermost first.
};

/// The simulator's services. Each acts for the running thread. Exported kernels use this table, so it grows only at its
/// end.
struct Host {
  int (*position)(Position which);
  /// Reports an access of `bytes` that is out of range or not aligned to `alignment`.
  void (*reject)(const Place& place, int bytes, int alignment);
  /// Precedes an access in a checked kernel. For a Write, `value` points to the new bytes.
  void (*access)(const Place& place, int bytes, Use use, const void* value, int halves);
  /// Follows an atomic. `polls` says that it left the memory as it was and that the kernel uses what it found.
  void (*after_atomic)(const Place& place, bool acquires, bool releases, bool polls);
  char* (*shared_memory)(long long offset, long long bytes, int line);
  void (*fail_assertion)(const char* message, const char* file, int line);

  unsigned long long (*shuffle)(Exchange kind, unsigned long long value, int lane, int width, int line);
  bool (*elect)(int line);
  /// Waits for all 32 lanes. The last to come gets true and their `requests`, and acts before any other goes on.
  bool (*meet_warp)(void* request, void** requests, int line);
  void (*sync_warp)(int line);
  void (*sync_team)(int name, int threads, bool waits, int line);  ///< No threads means the whole block.
  void (*sync_grid)(int line);
  void (*set_registers)(int from, int to, int line);

  void (*init_barrier)(const Place& barrier, int arrivals);
  void (*arrive)(const Place& barrier, int bytes, bool counts);
  void (*await_phase)(const Place& barrier, int parity);
  void (*commit)(Queue queue);
  void (*wait)(Queue queue, int pending);
  void (*fence_async_proxy)();

  void (*copy_async)(const Place& to, const Place& from, int bytes, bool valid);
  void (*move_matrices)(const Place& registers, const Place& row, int count, bool transposed, bool stores);
  void (*bulk_load)(const Place& to, const Box& box, const Place& barrier);
  void (*bulk_store)(const Place& from, const Box& box);
  void (*mma)(const Product& product);
  void (*wgmma)(const Product& product);

  /// Foreign source gets the address of this buffer, and may write any of it unseen.
  void (*lend)(const Span& buffer);
  void (*sparse_mma)(const SparseProduct& product);
  void (*sparse_wgmma)(const SparseProduct& product);
  void (*arrive_after_loads)(const Place& barrier);

  // `block` is a rank in the running thread's cluster, and `receivers` has a bit for each such rank.
  void (*arrive_in_cluster)(bool releases, int line);
  void (*wait_for_cluster)(int line);
  void (*arrive_at)(const Place& barrier, int block);
  void (*send)(const Place& to, const void* value, int bytes, int block);
  void (*multicast)(const Place& to, const Box& box, const Place& barrier, int receivers);

  // Of AMD's devices, whose waves are one warp or two.
  void (*sync_wave)(int line);
  /// Precedes a block barrier. `orders_tensors` is false for one that orders only shared memory.
  void (*reach_barrier)(int wave_size, bool orders_tensors, int line);
  /// An MFMA or WMMA of the architecture gfx`gfx`. A lane's elements of an operand lie `stride_bytes` apart.
  void (*wave_product)(const Product& product, int gfx);

  // Of Blackwell's tensor memory. A move has the shape 32x32b, 16x128b or 16x256b, as `bits` says.
  void (*allocate_tensor)(const Place& slot, int columns, int blocks);
  void (*free_tensor)(unsigned address, int columns, int line);
  void (*move_tensor)(const Place& registers, unsigned address, int bits, int repeats, bool stores);
  void (*order_tensor)(TensorOrder step);
  void (*tensor_product)(const TensorProduct& product);
  void (*arrive_after_products)(const Place& barrier, bool in_pair);
  void (*spread_scales)(unsigned address, const Descriptor& rows, const Format& bytes, int blocks);
  void (*load_for_pair)(const Place& to, const Box& box, const Place& barrier);

  void (*bulk_add)(const Place& from, const Box& box);
};

}  // namespace tegula::simulator

#endif
