// A matrix product that keeps a block of its result in vector registers.
namespace tg {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kAccumulators = 24, kPanelVectors = 4;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32, kAccumulators = 12, kPanelVectors = 2;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kAccumulators = 20, kPanelVectors = 4;
#else
constexpr int kVectorBytes = 16, kAccumulators = 8, kPanelVectors = 2;
#endif

// c[i * CRow + j] += a[i * ARow + k * AStep] * b[k * BRow + j], summed over k < K.
template <class T, int K, i64 ARow, i64 AStep, i64 BRow, i64 CRow>
struct Product {
  template <int Rows, int Vectors, int Lanes>
  static TG_FUNCTION void block(const T* a, const T* b, T* c, bool clear) {
    typedef T Vector __attribute__((vector_size(Lanes * sizeof(T)), aligned(sizeof(T))));
    Vector sums[Rows][Vectors];
#pragma GCC unroll 32
    for (int n = 0; n < Rows * Vectors; ++n) sums[n / Vectors][n % Vectors] = Vector{};
#pragma GCC unroll 1
    for (int k = 0; k < K; ++k, a += AStep, b += BRow) {
#pragma GCC unroll 32
      for (int n = 0; n < Rows * Vectors; ++n) {
        sums[n / Vectors][n % Vectors] += a[n / Vectors * ARow] * ((const Vector*)b)[n % Vectors];
      }
    }
#pragma GCC unroll 32
    for (int n = 0; n < Rows * Vectors; ++n) {
      Vector& result = ((Vector*)(c + n / Vectors * CRow))[n % Vectors];
      result = clear ? sums[n / Vectors][n % Vectors] : result + sums[n / Vectors][n % Vectors];
    }
  }

  // All M rows of `Vectors * Lanes` columns.
  template <int M, int Vectors, int Lanes>
  static __attribute__((noinline)) void panel(const T* a, const T* b, T* c, bool clear) {
    constexpr int rows = kAccumulators / Vectors < 8 ? kAccumulators / Vectors : 8;
#pragma GCC unroll 1
    for (int i = 0; i < M / rows; ++i, a += rows * ARow, c += rows * CRow) block<rows, Vectors, Lanes>(a, b, c, clear);
    if constexpr (M % rows != 0) block<M % rows, Vectors, Lanes>(a, b, c, clear);
  }

  // Wide panels, then a narrow one, then the columns that are left with shorter vectors.
  template <int M, int N, int Lanes = kVectorBytes / sizeof(T)>
  static void multiply(const T* a, const T* b, T* c, bool clear) {
    constexpr int width = kPanelVectors * Lanes, wide = N / width * width, done = N / Lanes * Lanes;
    if constexpr (wide > 0) {
      for (int j = 0; j < wide; j += width) panel<M, kPanelVectors, Lanes>(a, b + j, c + j, clear);
    }
    if constexpr (done > wide) panel<M, (done - wide) / Lanes, Lanes>(a, b + wide, c + wide, clear);
    if constexpr (N > done) multiply<M, N - done, Lanes / 2>(a, b + done, c + done, clear);
  }
};

}  // namespace tg
