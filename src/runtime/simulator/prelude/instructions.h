// The device's instructions, as calls to the simulator.
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx tg::position(tg::Position::Thread)
#define blockIdx tg::position(tg::Position::Block)
#define gridDim tg::position(tg::Position::Blocks)
#define TG_LINE int line = __builtin_LINE()

#define __syncthreads tg::sync_block
#define __threadfence() __atomic_thread_fence(__ATOMIC_SEQ_CST)

#include <stdio.h>

namespace tg {

struct Coordinates {
  u32 x;
};
TG_FUNCTION Coordinates position(Position which) { return {u32(host->position(which))}; }

template <class... Values>
TG_FUNCTION void print(const char* format, Values... values) {
  printf(format, values...);
  fflush(nullptr);
}
TG_FUNCTION void fail(const char* message, const char* file, int line) { host->fail_assertion(message, file, line); }

// The device has instructions for these, which round as the operation in float and a conversion do.
template <class T>
TG_FUNCTION T add(T a, T b) {
  return narrow(to_float(a) + to_float(b), T());
}
template <class T>
TG_FUNCTION T subtract(T a, T b) {
  return narrow(to_float(a) - to_float(b), T());
}
template <class T>
TG_FUNCTION T multiply(T a, T b) {
  return narrow(to_float(a) * to_float(b), T());
}

template <class T>
TG_FUNCTION T lesser(T a, T b) {
  return narrow(min(to_float(a), to_float(b)), T());
}
template <class T>
TG_FUNCTION T greater(T a, T b) {
  return narrow(max(to_float(a), to_float(b)), T());
}

// The same on two values of type T in each word.
#define TG_PAIR(name, result)                                                      \
  template <class T>                                                               \
  TG_FUNCTION u32 name(u32 first, u32 second, u32 third = 0) {                     \
    u32 pair = 0;                                                                  \
    for (int shift = 0; shift < 32; shift += 16) {                                 \
      const float a = to_float(bit_cast<T>(u16(first >> shift)));                  \
      const float b = to_float(bit_cast<T>(u16(second >> shift)));                 \
      [[maybe_unused]] const float c = to_float(bit_cast<T>(u16(third >> shift))); \
      pair |= u32(bit_cast<u16>(narrow(result, T()))) << shift;                    \
    }                                                                              \
    return pair;                                                                   \
  }
TG_PAIR(pair_add, a + b)
TG_PAIR(pair_subtract, a - b)
TG_PAIR(pair_multiply, (a * b))
TG_PAIR(pair_fma, to_odd(double(a) * b + c))
TG_PAIR(pair_min, min(a, b))
TG_PAIR(pair_max, max(a, b))
template <class T>
TG_FUNCTION u32 pair_from_float8(u32 bytes) {
  const auto widened = [](u8 byte) { return u32(bit_cast<u16>(to_half(to_float(T(byte))))); };
  return widened(u8(bytes)) | widened(u8(bytes >> 8)) << 16;
}
template <class T>
TG_FUNCTION u32 pair_to_float8(u32 low, u32 high) {
  return u32(narrow(bit_cast<float>(low), T())) | u32(narrow(bit_cast<float>(high), T())) << 8;
}

// ---- Warps and barriers.

template <class T>
TG_FUNCTION T exchange(Exchange kind, T value, int lane, int width, int line) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = host->shuffle(kind, bits, lane, width, line);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}
#define TG_SHUFFLE(NAME, KIND)                                 \
  template <class T>                                           \
  TG_FUNCTION T NAME(T value, int lane, int width, TG_LINE) {  \
    return exchange(Exchange::KIND, value, lane, width, line); \
  }
TG_SHUFFLE(shuffle_xor, Xor)
TG_SHUFFLE(shuffle_up, Up)
TG_SHUFFLE(shuffle_down, Down)
TG_SHUFFLE(shuffle, Index)
TG_FUNCTION u32 ballot(bool value, TG_LINE) { return u32(host->shuffle(Exchange::Ballot, value, 0, 32, line)); }
TG_FUNCTION u32 match(u32 value, TG_LINE) {
  u32 lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= u32(shuffle(value, lane, 32, line) == value) << lane;
  return lanes;
}
TG_FUNCTION u32 mask_and_set(u32 x, u32 mask, u32 bits) { return (x & mask) | bits; }
TG_FUNCTION u32 mask_and_flip(u32 x, u32 mask, u32 bits) { return (x & mask) ^ bits; }
template <int Warps = 0, bool Uniform = true>
TG_FUNCTION int warp_index() {
  return host->position(Position::Thread) / 32;
}
TG_FUNCTION bool elect(TG_LINE) { return host->elect(line); }

TG_FUNCTION void sync_warp(TG_LINE) { host->sync_warp(line); }
TG_FUNCTION void sync_block(TG_LINE) { host->sync_team(0, 0, true, line); }
TG_FUNCTION void sync_team(int name, int threads, TG_LINE) { host->sync_team(name, threads, true, line); }
TG_FUNCTION void signal_team(int name, int threads, TG_LINE) { host->sync_team(name, threads, false, line); }
TG_FUNCTION void sync_grid(TG_LINE) { host->sync_grid(line); }
template <int From, int To>
TG_FUNCTION void set_registers(TG_LINE) {
  host->set_registers(From, To, line);
}

template <class T>
TG_FUNCTION Pointer<T> afresh(Pointer<T> common, i64 own) {
  common.offset += own * i64(sizeof(T));
  return common;
}

TG_SERVICE void init_barrier(Pointer<u64> barrier, int arrivals) { host->init_barrier(barrier.place(), arrivals); }
TG_FUNCTION void publish_barriers() {}
template <int Bytes = 0, bool Counts = true>
TG_SERVICE void arrive(Pointer<u64> barrier) {
  host->arrive(barrier.place(), Bytes, Counts);
}
TG_SERVICE void arrive_after_loads(Pointer<u64> barrier) { host->arrive_after_loads(barrier.place()); }
TG_SERVICE void await_phase(Pointer<u64> barrier, int parity) { host->await_phase(barrier.place(), parity); }

// ---- Clusters. Launches never overlap here.

TG_FUNCTION void wait_for_last_launch() {}
TG_FUNCTION void let_next_launch_start() {}
template <Order Ordering>
TG_FUNCTION void arrive_in_cluster(TG_LINE) {
  host->arrive_in_cluster(releases(Ordering), line);
}
TG_FUNCTION void wait_for_cluster(TG_LINE) { host->wait_for_cluster(line); }
TG_FUNCTION void fence_cluster() {}
TG_FUNCTION void fence_cluster_proxy() { host->fence_async_proxy(); }
TG_SERVICE void arrive_at(Pointer<u64> barrier, int block) { host->arrive_at(barrier.place(), block); }
template <class T>
TG_SERVICE void send(Pointer<T> to, typename Plain<T>::Type value, int block) {
  host->send(to.place(), &value, sizeof(T), block);
}

// ---- Asynchronous work.

#define TG_QUEUE(NAME, QUEUE)                                      \
  TG_FUNCTION void commit_##NAME() { host->commit(Queue::QUEUE); } \
  template <int Pending>                                           \
  TG_FUNCTION void wait_##NAME() {                                 \
    host->wait(Queue::QUEUE, Pending);                             \
  }
TG_QUEUE(loads, Loads)
TG_QUEUE(matrix, Matrix)
TG_QUEUE(stores, Stores)
TG_FUNCTION void fence_async_proxy() { host->fence_async_proxy(); }
template <int Pending>
TG_FUNCTION void finish_stores() {
  wait_stores<Pending>();
}
TG_FUNCTION void fence_global_proxy() {}
TG_FUNCTION void fence_matrix() {}
template <class T>
TG_FUNCTION void pin(T&) {}

template <int Bytes, class To, class From>
TG_SERVICE void copy_async(Pointer<To> to, Pointer<From> from, bool valid = true) {
  host->copy_async(to.place(), from.place(), Bytes, valid);
}
template <int Count, bool Transposed = false, class To, class From>
TG_SERVICE void load_matrices(Pointer<To> to, Pointer<From> row) {
  host->move_matrices(to.place(), row.place(), Count, Transposed, false);
}
template <int Count, bool Transposed = false, class To, class From>
TG_SERVICE void store_matrices(Pointer<To> row, Pointer<From> from) {
  host->move_matrices(from.place(), row.place(), Count, Transposed, true);
}

struct TensorMap {
  const void* encoded;
};
TG_FUNCTION void prefetch(const TensorMap&) {}
template <Eviction = EvictNormal, class T, class... Corner>
TG_SERVICE void bulk_load(Pointer<T> to, Pointer<u64> barrier, const TensorMap& map, Corner... corner) {
  host->bulk_load(to.place(), {map.encoded, sizeof...(corner), {int(corner)...}}, barrier.place());
}
template <int Receivers, Eviction, class T, class... Corner>
TG_SERVICE void multicast(Pointer<T> to, Pointer<u64> barrier, const TensorMap& map, Corner... corner) {
  host->multicast(to.place(), {map.encoded, sizeof...(corner), {int(corner)...}}, barrier.place(), Receivers);
}
template <Eviction = EvictNormal, class T, class... Corner>
TG_SERVICE void bulk_store(Pointer<T> from, const TensorMap& map, Corner... corner) {
  host->bulk_store(from.place(), {map.encoded, sizeof...(corner), {int(corner)...}});
}
template <Eviction = EvictNormal, class... Corner>
TG_SERVICE void bulk_add(Pointer<float> from, const TensorMap& map, Corner... corner) {
  host->bulk_add(from.place(), {map.encoded, sizeof...(corner), {int(corner)...}});
}

// ---- Matrix units. They read only the upper 19 bits of a float that they multiply.

template <class T, bool Factor>
static void read_elements(const char* elements, int count, double* values) {
  for (int i = 0; i < count; i++) {
    const T element = ((const T*)elements)[i];
    if constexpr (__is_enum(T)) {
      values[i] = to_float(element);
    } else if constexpr (Factor && sizeof(T) == 4) {
      values[i] = bit_cast<float>(bit_cast<u32>(element) & ~0x1fffu);
    } else {
      values[i] = element;
    }
  }
}
template <class T>
static void write_element(char* element, double value) {
  if constexpr (__is_enum(T)) {
    *(T*)element = narrow(to_odd(value), T());
  } else if constexpr (T(0.5) == 0) {
    *(T*)element = T(i64(value));
  } else {
    *(T*)element = T(value);
  }
}

template <class T>
TG_FUNCTION Operand factor(Pointer<T> start) {
  return {start.place(), {sizeof(T), read_elements<T, true>, nullptr}, 0, 0, 0, true};
}
TG_FUNCTION const Operand& factor(const Operand& tile) { return tile; }
template <class T>
TG_FUNCTION Operand accumulator(Pointer<T> start) {
  return {start.place(), {sizeof(T), read_elements<T, false>, write_element<T>}, 0, 0, 0, true};
}

template <int Swizzle, int Leading, int Stride, bool KMajor = true, class T>
TG_SERVICE Operand tile(const Array<T>& buffer, Index chunk) {
  Operand operand = factor(Pointer<T>{buffer.span, chunk.value * 16, chunk.line});
  return {operand.start, operand.format, Swizzle, Leading, Stride, KMajor};
}
template <int M, int N, int K, class C, class A, class B>
TG_SERVICE void mma(Pointer<C> c, Pointer<A> a, Pointer<B> b) {
  host->mma({M, N, K, factor(a), factor(b), accumulator(c), true});
}
template <int N, class C, class A>
TG_SERVICE void wgmma(Pointer<C> c, const A& a, const Operand& b, bool accumulate) {
  host->wgmma({64, N, 32 / b.format.bytes, factor(a), b, accumulator(c), accumulate});
}
template <int M, int N, int K, class C, class A, class B>
TG_SERVICE void sparse_mma(Pointer<C> c, Pointer<A> a, Pointer<B> b, Pointer<u16> pattern) {
  host->sparse_mma({{M, N, K, factor(a), factor(b), accumulator(c), true}, pattern.place()});
}
template <int N, class C, class A>
TG_SERVICE void sparse_wgmma(Pointer<C> c, const A& a, const Operand& b, Pointer<u16> pattern, bool accumulate) {
  host->sparse_wgmma({{64, N, 64 / b.format.bytes, factor(a), b, accumulator(c), accumulate}, pattern.place()});
}

// ---- WMMA, at 16x16x16. The device does not say how a tile lies in the lanes; here it lies as two tiles of mma.sync
// side by side do, in the first eight of a lane's elements.

template <class T>
TG_FUNCTION Pointer<T> slot_of(Pointer<T> tile, int slot) {
  return {tile.span, tile.offset + slot * i64(sizeof(T)), tile.line};
}
template <class T>
TG_FUNCTION T element(Pointer<T> tile, int slot) {
  return *(T*)slot_of(tile, slot).reach(sizeof(T), Use::Read);
}
template <char Role, bool ColumnMajor, class T>
TG_FUNCTION Pointer<T> wmma_place(Pointer<T> start, int stride, int slot) {
  // The first line must be aligned to 32 bytes (16, for bytes), and every other to 16.
  locate(start.place(), sizeof(T), 16);
  if (TG_CHECKED && sizeof(T) > 1 && start.offset % 32 != 0) host->reject(start.place(), sizeof(T), 32);
  locate({start.span, start.offset + stride * i64(sizeof(T)), start.line}, sizeof(T), 16);
  const int lane = host->position(Position::Thread) % 32;
  const int pair = lane % 4 * 2 + slot % 2;
  const int row = Role == 'b' ? pair + slot / 2 % 2 * 8 : lane / 4 + slot / 2 % 2 * 8;
  const int column = (Role == 'b' ? lane / 4 : pair) + slot / 4 * 8;
  const i64 offset = ColumnMajor ? i64(column) * stride + row : i64(row) * stride + column;
  return {start.span, start.offset + offset * i64(sizeof(T)), start.line};
}
template <int Count, class T>
TG_SERVICE void wmma_fill(Pointer<T> tile, typename Plain<T>::Type value) {
  for (int slot = 0; slot < Count; slot++) store(slot_of(tile, slot), value);
}
template <char Role, bool ColumnMajor, bool Shared, class T, class From>
TG_SERVICE void wmma_load(Pointer<T> tile, Pointer<From> start, int stride) {
  for (int slot = 0; slot < 8; slot++) {
    store(slot_of(tile, slot), element(wmma_place<Role, ColumnMajor>(start, stride, slot), 0));
  }
}
template <bool ColumnMajor, bool Shared, class T>
TG_SERVICE void wmma_store(Pointer<T> tile, Pointer<T> start, int stride) {
  for (int slot = 0; slot < 8; slot++) store(wmma_place<'c', ColumnMajor>(start, stride, slot), element(tile, slot));
}
template <class T>
struct SixteenBits {
  typedef T Type;
};
template <>
struct SixteenBits<i8> : SixteenBits<i16> {};
template <>
struct SixteenBits<u8> : SixteenBits<i16> {};
template <bool AColumnMajor, bool BColumnMajor, class C, class A>
TG_SERVICE void wmma_multiply(Pointer<C> d, Pointer<A> a, Pointer<A> b, Pointer<C> c) {
  Local<typename SixteenBits<A>::Type, 8> left(a.line), right(b.line);
  for (int slot = 0; slot < 8; slot++) {
    store(left + Index(slot, a.line), element(a, slot));
    store(right + Index(slot, b.line), element(b, slot));
    store(slot_of(d, slot), element(c, slot));
  }
  for (int side = 0; side < 2; side++) {
    mma<16, 8, 16>(Pointer<C>{d.span, d.offset + side * 4 * i64(sizeof(C)), d.line}, left + 0, right + side * 4);
  }
}

// ---- Block-scaled mma.sync, with selectors of 0. Each lane scales the elements that it holds, in double.

template <class T>
TG_FUNCTION double scaled_element(Pointer<T> registers, int index) {
  if constexpr (__is_enum(T)) {
    return to_float(element(registers, index));
  } else {
    const double kFloat4[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const int code = element(registers, index / 2) >> index % 2 * 4;
    return code & 8 ? -kFloat4[code & 7] : kFloat4[code & 7];
  }
}
template <int K, int Run, class Factor, class A, class B>
TG_SERVICE void scaled_mma(Pointer<float> c, Pointer<A> a, Pointer<B> b, Pointer<u32> a_factors,
                           Pointer<u32> b_factors) {
  constexpr int kInRegister = K / 8;
  const int lane = host->position(Position::Thread) % 32;
  const int first = lane / 4 * 4;
  // The first two lanes of a quad give the factors of its two rows, and the first those of its column.
  const u32 of_a = element(a_factors, 0);
  const u32 words[] = {shuffle(of_a, first, 32, c.line), shuffle(of_a, first + 1, 32, c.line),
                       shuffle(element(b_factors, 0), first, 32, c.line)};
  Local<double, 4 * kInRegister> left(a.line);
  Local<double, 2 * kInRegister> right(b.line);
  for (int own = 0; own < 2 * kInRegister; own++) {
    const int half = own / kInRegister, place = own % kInRegister;
    const int k = half * K / 2 + lane % 4 * kInRegister + place;
    const auto factor = [&](int line) { return double(to_float(Factor(u8(words[line] >> k / Run * 8)))); };
    for (int row = 0; row < 2; row++) {
      store(left + Index(2 * own + row, a.line),
            scaled_element(a, (2 * half + row) * kInRegister + place) * factor(row));
    }
    store(right + Index(own, b.line), scaled_element(b, own) * factor(2));
  }
  mma<16, 8, K>(c, left + Index(0, a.line), right + Index(0, b.line));
}

// ---- Entry.

template <class T>
TG_FUNCTION T unpack(const Span& argument) {
  T value;
  __builtin_memcpy((void*)&value, &argument, sizeof(T));
  return value;
}
template <class... Parameters>
TG_FUNCTION void enter(void (*kernel)(Parameters...), const Span* arguments) {
  // Braces fix the order in which the arguments are taken.
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, unpack<Parameters>(*arguments++)...};
}

}  // namespace tg

extern "C" void tegula_connect(const tg::Host* host) { tg::host = host; }
