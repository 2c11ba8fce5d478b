// Buffers and plain accesses on a device, in CUDA and in HIP.
namespace tg {

template <class T>
using Input = const T* __restrict__;
template <class T>
using Output = T* __restrict__;
template <class T>
using Aliased = T*;
template <class T, int Count>
using Local = T[Count];
#define TG_DEFINED = {}

// for: shared shared_memory
extern __shared__ __align__(1024) char shared_memory[];
template <class T>
TG_FUNCTION T* shared(int offset, int /*bytes*/) {
  return (T*)(shared_memory + offset);
}

// for: view
template <class To>
TG_FUNCTION To* view(const void* buffer) {
  return (To*)buffer;
}

// for: store
template <class T>
TG_FUNCTION void store(T* to, typename Plain<T>::Type value) {
  *to = value;
}

// for: move
template <int Bytes>
TG_FUNCTION void move(void* to, const void* from) {
  if constexpr (Bytes == 16) *(uint4*)to = *(const uint4*)from;
  if constexpr (Bytes == 8) *(uint2*)to = *(const uint2*)from;
  if constexpr (Bytes == 4) *(u32*)to = *(const u32*)from;
  if constexpr (Bytes == 2) *(u16*)to = *(const u16*)from;
  if constexpr (Bytes == 1) *(u8*)to = *(const u8*)from;
}
template <int Bytes>
TG_FUNCTION void move(void* to, const void* from, bool valid) {
  if constexpr (Bytes == 16) *(uint4*)to = valid ? *(const uint4*)from : uint4{};
  if constexpr (Bytes == 8) *(uint2*)to = valid ? *(const uint2*)from : uint2{};
  if constexpr (Bytes == 4) *(u32*)to = valid ? *(const u32*)from : 0;
  if constexpr (Bytes == 2) *(u16*)to = valid ? *(const u16*)from : 0;
}

// for:
}  // namespace tg
