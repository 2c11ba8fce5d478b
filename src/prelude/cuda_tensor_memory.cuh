// Blackwell's tensor memory, and the products that sum in it.
namespace tg {

// for: allocate_tensor tensor_address free_tensor
// `Blocks` share each product of a kernel, and every instruction must say so.
template <int Columns, int Blocks>
TG_FUNCTION void allocate_tensor(u32* slot) {
  asm volatile(
      "tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;"
      "tcgen05.relinquish_alloc_permit.cta_group::%2.sync.aligned;" ::"r"(shared_address(slot)),
      "n"(Columns), "n"(Blocks)
      : "memory");
}
TG_FUNCTION u32 tensor_address(const u32* slot) { return *slot; }
template <int Columns, int Blocks>
TG_FUNCTION void free_tensor(u32 address) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address), "n"(Columns), "n"(Blocks)
               : "memory");
}

// for: load_tensor store_tensor
// `Bits` is that of the shapes 32x32b, 16x128b and 16x256b.
template <int Bits, int Repeats, class T>
__device__ void load_tensor(T* registers, u32 address);
template <int Bits, int Repeats, class T>
__device__ void store_tensor(T* registers, u32 address);

// for: spread_scales
template <int Blocks>
TG_FUNCTION void spread_scales(u32 address, u64 rows) {
  asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;" ::"r"(address), "l"(rows), "n"(Blocks) : "memory");
}

// for: load_for_pair
// As `bulk_load`, but its bytes count on the barrier of the pair's first block.
template <Eviction, class... Corner>
__device__ void load_for_pair(void* to, u64* barrier, const TensorMap& map, Corner... corner);
TG_FUNCTION u32 in_first_of_pair(u64* barrier) {
  u32 address;
  asm("{.reg .u32 rank; mov.u32 rank, %%cluster_ctarank; and.b32 rank, rank, -2; mapa.shared::cluster.u32 %0, %1, "
      "rank;}"
      : "=r"(address)
      : "r"(shared_address(barrier)));
  return address;
}

// for: wait_tensor_loads wait_tensor_stores fence_before_sync fence_after_sync
TG_FUNCTION void wait_tensor_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
TG_FUNCTION void wait_tensor_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }
TG_FUNCTION void fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
TG_FUNCTION void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// for: arrive_after_products
template <int Blocks>
TG_FUNCTION void arrive_after_products(u64* barrier) {
  asm volatile(
      "tcgen05.commit.cta_group::%1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(shared_address(barrier)),
      "n"(Blocks)
      : "memory");
}

// for: arrive_in_pair
TG_FUNCTION void arrive_in_pair(u64* barrier) {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  asm volatile(
      "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;" ::"r"(
          shared_address(barrier)),
      "h"(u16(3 << (rank & ~1u)))
      : "memory");
}

// for: descriptor
// Of the operand that starts `chunk` times 16 bytes into `buffer`. No sum leaves the low word.
template <u64 Fields, class T>
TG_FUNCTION u64 descriptor(T* buffer, int chunk) {
  const u32 origin = shared_address(shared_memory) >> 4 & 0x3fff;
  const u32 low = origin + (u32((char*)buffer - shared_memory) / 16 + u32(Fields)) + chunk;
  u64 bits;
  asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(low), "r"(u32(Fields >> 32)));
  return bits;
}

// for: tensor_mma
enum class TensorKind { F16, Tf32, F8f6f4, I8, Mxf8f6f4 };
// `a` is a descriptor, or an address in tensor memory, as the scales of a kind that has them are.
template <TensorKind Kind, int Blocks, class A, class... Scales>
__device__ void tensor_mma(u32 sums, A a, u64 b, u32 instruction, bool accumulate, Scales... scales);

// for:
}  // namespace tg
