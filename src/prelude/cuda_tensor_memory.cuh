// Blackwell's tensor memory, and the products that sum in it.
namespace tg {

// for: allocate_tensor tensor_address free_tensor
template <int Columns>
TG_FUNCTION void allocate_tensor(u32* slot) {
  asm volatile(
      "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
      "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::"r"(shared_address(slot)),
      "n"(Columns)
      : "memory");
}
TG_FUNCTION u32 tensor_address(const u32* slot) { return *slot; }
template <int Columns>
TG_FUNCTION void free_tensor(u32 address) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "n"(Columns) : "memory");
}

// for: load_tensor store_tensor
template <int Bits, int Repeats, class T>
__device__ void load_tensor(T* registers, u32 address);
template <int Bits, int Repeats, class T>
__device__ void store_tensor(T* registers, u32 address);

// for: wait_tensor_loads wait_tensor_stores fence_before_sync fence_after_sync
TG_FUNCTION void wait_tensor_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
TG_FUNCTION void wait_tensor_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }
TG_FUNCTION void fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
TG_FUNCTION void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// for: arrive_after_products
TG_FUNCTION void arrive_after_products(u64* barrier) {
  asm volatile(
      "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(shared_address(barrier))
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
enum class TensorKind { F16, Tf32, F8f6f4, I8 };
// `a` is a descriptor, or an address in tensor memory.
template <TensorKind Kind, class A>
__device__ void tensor_mma(u32 sums, A a, u64 b, u32 instruction, bool accumulate);

// for:
}  // namespace tg
