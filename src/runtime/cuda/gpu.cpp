#include "runtime/cuda/gpu.h"

#include <climits>

#include "runtime/cuda/card.h"

namespace tegula::cuda {

const Gpu& gpu(std::optional<int> index) { return index ? Driver::get().at(*index) : Card::current(); }

int gpu_count() { return static_cast<int>(Driver::get().gpus().size()); }

std::string driver_trouble() { return Driver::get().trouble(); }

int newest_version() { return gpu_count() > 0 ? Driver::get().at(0).cuda_version : INT_MAX; }

}  // namespace tegula::cuda
