// Builds a tile GEMM with no Python, compiles it for the best device present, and checks it on two sizes.
#include <tegula/tegula.h>

#include <bit>
#include <iostream>
#include <random>

namespace T = tegula::language;

T::Program matmul(int N, int K, int block_M = 128, int block_N = 128, int block_K = 32) {
  return T::prim_func("gemm", [&] {
    auto M = T::dynamic("M");
    auto A = T::Tensor("A", {M, K}, T::bfloat16);
    auto B = T::Tensor("B", {K, N}, T::bfloat16);
    auto C = T::Tensor("C", {M, N}, T::float32);
    T::Kernel({T::ceildiv(N, block_N), T::ceildiv(M, block_M)}, 128, [&](auto x, auto y) {
      auto a = T::alloc_shared("a", {block_M, block_K}, T::bfloat16);
      auto b = T::alloc_shared("b", {block_K, block_N}, T::bfloat16);
      auto c = T::alloc_fragment("c", {block_M, block_N}, T::float32);
      T::clear(c);
      T::Pipelined(T::ceildiv(K, block_K), 3, [&](auto k) {
        T::copy(A(y * block_M, k * block_K), a);
        T::copy(B(k * block_K, x * block_N), b);
        T::gemm(a, b, c);
      });
      T::copy(c, C(y * block_M, x * block_N));
    });
  });
}

// A bfloat16 is the upper half of a float.
float widened(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Small integers, whose sums are exact.
std::vector<uint16_t> random_values(int count) {
  static std::minstd_rand random;
  std::vector<uint16_t> values(count);
  for (uint16_t& bits : values) bits = std::bit_cast<uint32_t>(static_cast<float>(random() % 9) - 4) >> 16;
  return values;
}

int main() try {
  const int N = 256, K = 192;
  const tegula::Kernel gemm = tegula::compile(matmul(N, K), {.out_idx = {-1}});
  std::cout << gemm.target() << '\n' << gemm.report() << '\n';

  const std::vector<uint16_t> b = random_values(K * N);
  const tegula::Tensor weights = tegula::Tensor(b.data(), T::bfloat16, {K, N}).to(gemm.device());
  for (const int M : {256, 77}) {
    const std::vector<uint16_t> a = random_values(M * K);
    const tegula::Tensor rows = tegula::Tensor(a.data(), T::bfloat16, {M, K}).to(gemm.device());
    const tegula::Tensor c = gemm({rows, weights})[0].to(tegula::Device::host());

    for (int at = 0; at < M * N; ++at) {
      float sum = 0;
      for (int k = 0; k < K; ++k) sum += widened(a[at / N * K + k]) * widened(b[k * N + at % N]);
      if (c.data<float>()[at] != sum) throw std::runtime_error("element " + std::to_string(at) + " is wrong");
    }
    std::cout << M << " x " << N << " x " << K << " matches a plain loop.\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
