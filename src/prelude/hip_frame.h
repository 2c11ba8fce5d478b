// The words of CUDA that kernels use, for a compiler of HIP that has read no header. hiprtc has read some.
#ifndef __HIPCC_RTC__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#endif
#define TG_FUNCTION __device__ inline __attribute__((always_inline))

// A processor deals its waves out to four execution units.
#undef __launch_bounds__
#define __launch_bounds__(threads, blocks)                      \
  __attribute__((amdgpu_flat_work_group_size(threads, threads), \
                 amdgpu_waves_per_eu(((threads + TG_WAVE - 1) / TG_WAVE * blocks + 3) / 4)))

#define threadIdx (tg::Position{__builtin_amdgcn_workitem_id_x(), 0, 0})
#define blockIdx (tg::Position{__builtin_amdgcn_workgroup_id_x(), 0, 0})
#define gridDim (tg::Position{__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x(), 1, 1})

namespace tg {

struct Position {
  unsigned x, y, z;
};
template <class T, int Count>
using Vector = T __attribute__((ext_vector_type(Count)));
typedef Vector<unsigned, 2> uint2;
typedef Vector<unsigned, 4> uint4;

}  // namespace tg
