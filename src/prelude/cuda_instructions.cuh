// Warps, barriers and asynchronous work on the device.
namespace tg {

// for: print
template <class... Values>
TG_FUNCTION void print(const char* format, Values... values) {
  printf(format, values...);
}

// for: fail
TG_FUNCTION void fail(const char* message, const char* file, int line) {
#ifdef __CUDACC_RTC__
  __assertfail(message, file, line, "kernel", 1);
#else
  __assert_fail(message, file, line, "kernel");
#endif
}

// for: shuffle shuffle_xor shuffle_up shuffle_down
template <class T, class Exchange>
TG_FUNCTION T exchange(T value, Exchange word) {
  union {
    u32 words[(sizeof(T) + 3) / 4];
    T value;
  } both = {};
  both.value = value;
  both.words[0] = word(both.words[0]);
  if constexpr (sizeof(T) == 8) both.words[1] = word(both.words[1]);
  return both.value;
}
#define TG_SHUFFLE(name, builtin)                                                      \
  template <class T>                                                                   \
  TG_FUNCTION T name(T value, int lane, int width) {                                   \
    return exchange(value, [=](u32 word) { return builtin(~0u, word, lane, width); }); \
  }
TG_SHUFFLE(shuffle, __shfl_sync)
TG_SHUFFLE(shuffle_xor, __shfl_xor_sync)
TG_SHUFFLE(shuffle_up, __shfl_up_sync)
TG_SHUFFLE(shuffle_down, __shfl_down_sync)

// for: ballot
TG_FUNCTION u32 ballot(bool value) { return __ballot_sync(~0u, value); }

// for: match
TG_FUNCTION u32 match(u32 value) { return __match_any_sync(~0u, value); }

// for: warp_index
// A shuffled value is one that ptxas knows the warp to agree on, so what follows from it stays in uniform registers.
template <int Warps = 32, bool Uniform = true>
TG_FUNCTION int warp_index() {
  const int warp = Uniform ? __shfl_sync(~0u, threadIdx.x / 32, 0) : threadIdx.x / 32;
  __builtin_assume(u32(warp) < Warps);
  return warp;
}

// for: elect
TG_FUNCTION bool elect() {
#if __CUDA_ARCH__ >= 900
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
#else
  return threadIdx.x % 32 == 0;
#endif
}

// for: sync_warp
TG_FUNCTION void sync_warp() { __syncwarp(); }

// for: sync_block
TG_FUNCTION void sync_block() { __syncthreads(); }

// for: sync_team signal_team
TG_FUNCTION void sync_team(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
TG_FUNCTION void signal_team(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// for: sync_grid
// A cooperative launch gets a counter from the driver. Each round adds 2^31 to it in all.
TG_FUNCTION void sync_grid() {
  __syncthreads();
  if (threadIdx.x == 0) {
    u32 high, low;
    asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
    u32* counter = (u32*)(u64(high) << 32 | low) + 1;
    __threadfence();
    const u32 before = atomicAdd(counter, blockIdx.x == 0 ? (1u << 31) - gridDim.x + 1 : 1);
    while ((*(volatile u32*)counter ^ before) >> 31 == 0) {
    }
    __threadfence();
  }
  __syncthreads();
}

// for: wait_for_last_launch let_next_launch_start
TG_FUNCTION void wait_for_last_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
TG_FUNCTION void let_next_launch_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// for: arrive_in_cluster wait_for_cluster fence_cluster fence_cluster_proxy
template <Order Ordering>
TG_FUNCTION void arrive_in_cluster() {
  if constexpr (Ordering == Relaxed)
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  else
    asm volatile("barrier.cluster.arrive;" ::: "memory");
}
TG_FUNCTION void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
TG_FUNCTION void fence_cluster() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }
TG_FUNCTION void fence_cluster_proxy() { asm volatile("fence.proxy.async.shared::cluster;" ::: "memory"); }

// for: arrive_at
TG_FUNCTION void arrive_at(u64* barrier, int block) {
  asm volatile(
      "{.reg .u32 theirs; mapa.shared::cluster.u32 theirs, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [theirs];}" ::
          "r"(shared_address(barrier)),
      "r"(block)
      : "memory");
}

// for: send
template <class T>
TG_FUNCTION void send(T* to, typename Plain<T>::Type value, int block) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(to) : "r"(block));
  *to = value;
}

// for: set_registers
template <int From, int To>
TG_FUNCTION void set_registers() {
  if constexpr (To > From)
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(To));
  else
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(To));
}

// for: init_barrier
#if __CUDA_ARCH__ < 800
// Turing has no phase barrier. The first word counts the arrivals of two phases, and the second holds those of one.
TG_FUNCTION void init_barrier(u64* barrier, int arrivals) { *barrier = u64(arrivals) << 32; }
TG_FUNCTION void publish_barriers() {}
TG_FUNCTION void arrive(u64* barrier) {
  __threadfence_block();
  atomicInc((u32*)barrier, 2 * ((volatile u32*)barrier)[1] - 1);
}
TG_FUNCTION void await_phase(u64* barrier, int parity) {
  const volatile u32* words = (const volatile u32*)barrier;
#ifdef TG_WATCHDOG
  const i64 start = clock64();
#endif
  while ((words[0] >= words[1]) == (parity & 1)) {
#ifdef TG_WATCHDOG
    if (clock64() - start > 1ll << 33) __trap();
#endif
    __nanosleep(20);
  }
  __threadfence_block();
}
#else
TG_FUNCTION void init_barrier(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
TG_FUNCTION void publish_barriers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

template <int Bytes = 0, bool Counts = true>
TG_FUNCTION void arrive(u64* barrier) {
  const u32 address = shared_address(barrier);
  if constexpr (Bytes == 0 && Counts)
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  else if constexpr (Counts)
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "n"(Bytes) : "memory");
  else if constexpr (Bytes < 0)
    asm volatile("fence.acq_rel.cta; mbarrier.complete_tx.shared.b64 [%0], %1;" ::"r"(address), "n"(-Bytes) : "memory");
  else
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address), "n"(Bytes) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define TG_TEST_PHASE "mbarrier.try_wait.parity.shared.b64 over, [%0], %1;"
#else
#define TG_TEST_PHASE "mbarrier.test_wait.parity.shared.b64 over, [%0], %1;"
#endif
TG_FUNCTION void await_phase(u64* barrier, int parity) {
#ifdef TG_WATCHDOG
  // Traps after 2^33 cycles. A trap outside the asm block would make ptxas spill and serialise.
  asm volatile(
      "{.reg .pred over, late; .reg .u64 start, spent; mov.u64 start, %%clock64;"
      "again: " TG_TEST_PHASE
      "@over bra leave;"
      "mov.u64 spent, %%clock64; sub.u64 spent, spent, start; setp.gt.u64 late, spent, 0x200000000;"
      "@late trap; bra again; leave:}"
#else
  asm volatile("{.reg .pred over; again: " TG_TEST_PHASE "@!over bra again;}"
#endif
      ::"r"(shared_address(barrier)),
      "r"(parity & 1)
      : "memory");
}
#endif

// for: arrive_after_loads
TG_FUNCTION void arrive_after_loads(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// for: commit_loads wait_loads
TG_FUNCTION void commit_loads() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending>
TG_FUNCTION void wait_loads() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// for: commit_matrix wait_matrix
TG_FUNCTION void commit_matrix() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
TG_FUNCTION void wait_matrix() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// for: commit_stores wait_stores
TG_FUNCTION void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int Pending>
TG_FUNCTION void wait_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// for: finish_stores fence_global_proxy
// `wait_stores` waits only until shared memory has been read. This waits for the writes too.
template <int Pending>
TG_FUNCTION void finish_stores() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(Pending) : "memory");
}
TG_FUNCTION void fence_global_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// for: fence_async_proxy
TG_FUNCTION void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// for: fence_matrix
TG_FUNCTION void fence_matrix() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// for: pin
// No instruction, but the compiler must take each register as changed here.
template <int Count>
TG_FUNCTION void pin(float (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; i++) asm volatile("" : "+f"(registers[i])::"memory");
}
template <class T, int Count>
TG_FUNCTION void pin(T (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count * int(sizeof(T)) / 4; i++) asm volatile("" : "+r"(((u32*)registers)[i])::"memory");
}

// for: copy_async
#define TG_COPY_ASYNC(cache, rest, ...)                                                              \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], %2" rest ";" ::"r"(shared_address(to)), \
               "l"(__cvta_generic_to_global(from)), __VA_ARGS__                                      \
               : "memory")
template <int Bytes>
TG_FUNCTION void copy_async(void* to, const void* from) {
  if constexpr (Bytes == 16)
    TG_COPY_ASYNC("cg", "", "n"(Bytes));
  else
    TG_COPY_ASYNC("ca", "", "n"(Bytes));
}
template <int Bytes>
TG_FUNCTION void copy_async(void* to, const void* from, bool valid) {
  if constexpr (Bytes == 16)
    TG_COPY_ASYNC("cg", ", %3", "n"(Bytes), "r"(valid ? Bytes : 0));
  else
    TG_COPY_ASYNC("ca", ", %3", "n"(Bytes), "r"(valid ? Bytes : 0));
}

// for: load_matrices
#define TG_LOAD_MATRICES(count, registers, ...)                                                          \
  if constexpr (Count == count && Transposed)                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x" #count ".trans.shared.b16 " registers ", [%" #count "];" \
                 : __VA_ARGS__                                                                           \
                 : "r"(shared_address(row))                                                              \
                 : "memory");                                                                            \
  else if constexpr (Count == count)                                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x" #count ".shared.b16 " registers ", [%" #count "];"       \
                 : __VA_ARGS__                                                                           \
                 : "r"(shared_address(row))                                                              \
                 : "memory");
template <int Count, bool Transposed = false>
TG_FUNCTION void load_matrices(void* to, const void* row) {
  u32* w = (u32*)to;
  TG_LOAD_MATRICES(1, "{%0}", "=r"(w[0]))
  TG_LOAD_MATRICES(2, "{%0, %1}", "=r"(w[0]), "=r"(w[1]))
  TG_LOAD_MATRICES(4, "{%0, %1, %2, %3}", "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]))
}

// for: store_matrices
#define TG_STORE_MATRICES(count, registers, ...)                                                                      \
  if constexpr (Count == count && Transposed)                                                                         \
    asm volatile("stmatrix.sync.aligned.m8n8.x" #count ".trans.shared.b16 [%0], " registers                           \
                 ";" ::"r"(shared_address(row)),                                                                      \
                 __VA_ARGS__                                                                                          \
                 : "memory");                                                                                         \
  else if constexpr (Count == count)                                                                                  \
    asm volatile("stmatrix.sync.aligned.m8n8.x" #count ".shared.b16 [%0], " registers ";" ::"r"(shared_address(row)), \
                 __VA_ARGS__                                                                                          \
                 : "memory");
template <int Count, bool Transposed = false>
TG_FUNCTION void store_matrices(void* row, const void* from) {
  const u32* w = (const u32*)from;
  TG_STORE_MATRICES(1, "{%1}", "r"(w[0]))
  TG_STORE_MATRICES(2, "{%1, %2}", "r"(w[0]), "r"(w[1]))
  TG_STORE_MATRICES(4, "{%1, %2, %3, %4}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]))
}

// for: TensorMap
struct alignas(64) TensorMap {
  u64 words[16];
};
TG_FUNCTION void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
template <Eviction Priority>
TG_FUNCTION u64 cache_policy() {
  u64 policy;
  if constexpr (Priority == EvictFirst)
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  return policy;
}
// The corner's coordinates run outermost first.
template <Eviction = EvictNormal, class... Corner>
__device__ void bulk_load(void* to, u64* barrier, const TensorMap& map, Corner... corner);
template <int Receivers, Eviction, class... Corner>
__device__ void multicast(void* to, u64* barrier, const TensorMap& map, Corner... corner);
template <Eviction = EvictNormal, class... Corner>
__device__ void bulk_store(const void* from, const TensorMap& map, Corner... corner);
template <Eviction = EvictNormal, class... Corner>
__device__ void bulk_add(const void* from, const TensorMap& map, Corner... corner);

// for: mma
template <int M, int N, int K, class C, class A, class B>
__device__ void mma(C* c, A* a, B* b);

// for: scaled_mma
// Each `Run` elements along K share a factor. With K = 64, each byte of an operand holds two float4.
template <int K, int Run, class Factor, class A, class B>
__device__ void scaled_mma(float* c, A* a, B* b, u32* a_factors, u32* b_factors);

// for: sparse_mma
// The older spelling also takes positions in falling order, and is slower for it on later GPUs.
#if TG_CUDA_VERSION >= 1205
#define TG_SPARSE_MMA "mma.sp::ordered_metadata"
#else
#define TG_SPARSE_MMA "mma.sp"
#endif
template <int M, int N, int K, class C, class A, class B>
__device__ void sparse_mma(C* c, A* a, B* b, u16* pattern);

// for: mma_as_halves
// From Hopper on, ptxas turns a float8 mma.sync into two on float16, and version 13.0 then gets the upper half of a
// constant operand wrong. This is the same product, written out.
TG_FUNCTION u32 two_halves(const e4m3* pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(*(const u16*)pair));
  return halves;
}
TG_FUNCTION u32 two_halves(const e5m2* pair) { return __byte_perm(*(const u16*)pair, 0, 0x1404); }
template <class A, class B>
TG_FUNCTION void mma_as_halves(float* c, A* a, B* b) {
#pragma unroll
  for (int step = 0; step < 2; step++, a += 8, b += 4) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(two_halves(a)), "r"(two_halves(a + 4)), "r"(two_halves(a + 2)), "r"(two_halves(a + 6)),
          "r"(two_halves(b)), "r"(two_halves(b + 2)));
  }
}

// for: wmma_load wmma_store wmma_multiply
template <char Role, bool ColumnMajor, bool Shared, class T>
__device__ void wmma_load(T* tile, const T* start, int stride);
template <bool ColumnMajor, bool Shared, class T>
__device__ void wmma_store(T* tile, T* start, int stride);
template <bool AColumnMajor, bool BColumnMajor, class C, class A>
__device__ void wmma_multiply(C* d, A* a, A* b, C* c);

// for: wmma_fill
template <int Count, class T>
TG_FUNCTION void wmma_fill(T* tile, typename Plain<T>::Type value) {
#pragma unroll
  for (int i = 0; i < Count; i++) tile[i] = value;
}

// for: wgmma sparse_wgmma
template <class T, bool KMajor>
struct Tile {
  u64 descriptor;
};
// The operand that starts `chunk` times 16 bytes into `buffer`. No sum leaves the descriptor's low word.
template <int Swizzle, int Leading, int Stride, bool KMajor = true, class T>
TG_FUNCTION Tile<T, KMajor> tile(T* buffer, int chunk) {
  constexpr u32 kMode = Swizzle == 128 ? 1 : Swizzle == 64 ? 2 : Swizzle == 32 ? 3 : 0;
  const u32 origin = shared_address(shared_memory) >> 4 & 0x3fff;
  const u32 low = origin + (u32((char*)buffer - shared_memory) / 16 + (Leading / 16 << 16)) + chunk;
  u64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "r"(kMode << 30 | Stride / 16));
  return {descriptor};
}
template <int N, class C, class A, class B>
__device__ void wgmma(C* c, A a, B b, bool accumulate);
template <int N, class C, class A, class B>
__device__ void sparse_wgmma(C* c, A a, B b, u16* pattern, bool accumulate);

// for:
}  // namespace tg
