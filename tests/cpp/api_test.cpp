// The public C++ API, through its own headers alone.
#include <gtest/gtest.h>
#include <tegula/tegula.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <numeric>

namespace {

namespace T = tegula::language;
using Floats = std::vector<float>;
using tegula::Tensor;

class Api : public testing::Test {
 protected:
  void SetUp() override { setenv("TEGULA_CACHE_DIR", (folder + "/cache").c_str(), 1); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  const std::string folder = testing::TempDir() + "tegula-api-" + std::to_string(getpid());
};

template <class Failure = tegula::Error>
void expect_error(int line, const std::string& words, const std::function<void()>& work) {
  try {
    work();
    ADD_FAILURE() << "no error with: " << words;
  } catch (const Failure& error) {
    const std::string message = error.what();
    EXPECT_TRUE(message.starts_with(__FILE__ ":" + std::to_string(line) + ": ")) << line << ", " << message;
    EXPECT_NE(message.find(words), std::string::npos) << message;
  }
}
#define EXPECT_ERROR(words, ...) expect_error(__LINE__, words, [&] { __VA_ARGS__; })

Floats counting(int count) {
  Floats values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

Floats values_of(const Tensor& tensor) {
  const int64_t count = std::accumulate(tensor.shape().begin(), tensor.shape().end(), int64_t{1}, std::multiplies());
  return {tensor.data<float>(), tensor.data<float>() + count};
}

/// One block, with a vector and a tile to work on.
T::Program in_block(const std::function<void(T::Buffer, T::Buffer)>& body) {
  return T::prim_func("main", [&] {
    auto X = T::Tensor("X", {64}, T::float32);
    T::Kernel({1}, 32, [&](auto) { body(X, T::alloc_shared("tile", {16, 16}, T::float16)); });
  });
}

TEST_F(Api, ChecksAllocatesAndExportsAsPythonDoes) {
  const T::Program program = T::prim_func("shift", [] {
    auto n = T::dynamic("n");
    auto Y = T::Tensor("Y", {n}, T::float32);
    auto X = T::StridedTensor("X", {n}, {T::dynamic("step")}, T::float32);
    auto amount = T::Scalar("amount", T::int8);
    T::Kernel({T::ceildiv(n, 64)}, 32,
              [&](auto block) { T::Parallel({64}, [&](auto i) { Y(block * 64 + i) = X(block * 64 + i) + amount; }); });
  });
  const tegula::Kernel fresh = tegula::compile(program, {.target = "cpu", .out_idx = {0}});
  fresh.save(folder + "/shift");

  const Floats x = counting(8);
  const Tensor input(x.data(), T::float32, {3});
  for (const tegula::Kernel& kernel : {fresh, tegula::load(folder + "/shift")}) {
    EXPECT_EQ(kernel.target(), "cpu");
    EXPECT_EQ(kernel.source(), fresh.source());
    EXPECT_EQ(kernel.report(), fresh.report());
    EXPECT_EQ(values_of(kernel({input, -1}).at(0)), (Floats{-1, 0, 1}));
    EXPECT_EQ(values_of(kernel({Tensor(&x[1], T::float32, {3}).with_strides({3}), 1U}).at(0)), (Floats{2, 5, 8}));
    EXPECT_EQ(kernel({Tensor(x.data(), T::float32, {0}), 1}).at(0).shape(), Tensor::Shape{0});
    const Tensor own = Tensor::empty(T::float32, {3});
    EXPECT_TRUE(kernel({own, input, true}).empty());
    EXPECT_EQ(values_of(own), (Floats{1, 2, 3}));

    EXPECT_ERROR("shift() takes 3 arguments, or 2 without its outputs, but got 1", kernel({input}));
    EXPECT_ERROR("`amount` must be in the range of int8, -128 to 127, but got 300", kernel({input, 300}));
    EXPECT_ERROR("`amount` must be a scalar of type int8, but got the float 0.5", kernel({input, 0.5}));
    EXPECT_ERROR("`X` must have dtype float32, but got int32", kernel({Tensor(x.data(), T::int32, {3}), 1}));
    EXPECT_ERROR("`Y` is written by the kernel and must be writable", kernel({input, own, 1}));
    EXPECT_ERROR("`X` must have shape (2,)", kernel({Tensor::empty(T::float32, {2}), input, 1}));
    const Tensor elsewhere(own.data(), T::float32, {3}, tegula::Device::cuda());
    EXPECT_ERROR("must be on the device cpu", kernel({elsewhere, elsewhere, 1}));
  }
  EXPECT_ERROR("cannot read", tegula::load(folder + "/missing"));
  EXPECT_ERROR("unknown target `tpu`", tegula::compile(program, {.target = "tpu"}));
  expect_error<tegula::UnsupportedError>(__LINE__, "`webgpu`", [&] { tegula::compile(program, {.target = "webgpu"}); });
}

TEST_F(Api, RefusesTensorsThatNoMemoryHolds) {
  const Tensor own = Tensor::empty(T::float32, {2, 3});
  EXPECT_EQ(own.strides(), (Tensor::Shape{3, 1}));
  EXPECT_EQ(own.to(tegula::Device::host()).data(), own.data());
  EXPECT_ERROR("negative extent -1", Tensor::empty(T::float32, {2, -1}));
  EXPECT_ERROR("larger than any memory", Tensor::empty(T::float32, {INT64_MAX, INT64_MAX}));
  EXPECT_ERROR("rank 2 cannot have 1 strides", own.with_strides({1}));
  EXPECT_ERROR("outside the tensor's memory", own.with_strides({4, 1}));
  EXPECT_ERROR("200 is not a DType", Tensor::empty(tegula::DType{200}, {1}));
}

TEST_F(Api, ScalarsFollowCppAndValuesKeepWhatTheyHad) {
  const T::Program program = T::prim_func("scalars", [] {
    auto a = T::Scalar("a", T::int32), b = T::Scalar("b", T::int32);
    auto Out = T::Tensor("Out", {32}, T::float32);
    T::Kernel({1}, 1, [&](auto) {
      int next = 0;
      const auto put = [&](const T::Expr& value) { Out(next++) = value; };
      for (const T::Expr& value :
           {a / b, a % b, T::floordiv(a, b), T::floormod(a, b), T::ceildiv(a, b), a / 2.0, a - b * -a,
            (a & 12) | (b ^ 1), (a >> 1) + (b << 2) + ~a, T::min(a, b) + T::max(a, 10),
            T::if_then_else(a < b && !(a >= b), 3, 4), (a == b || a != b) + (a <= b) + (a > b),
            T::call("hypot", {3, b * 2}), T::cast(a * 20, T::int8), T::max_value(T::float16),
            T::reinterpret(b + 0x3f7ffffe, T::float32)}) {
        put(value);
      }

      auto cells = T::alloc_local("cells", {2}, T::int32);
      cells(0) = 1;
      cells(1) = 5;
      const auto first = cells(0);
      const T::Expr doubled = cells(0) * 2;
      const auto indexed = cells(cells(0));
      cells(0) = cells(1);
      cells(1) *= 3;
      for (const T::Expr& value : T::Exprs{first, doubled, indexed, cells(0), cells(1)}) put(value);

      auto sum = T::alloc_var("sum", T::int32, 100);
      T::serial({1, 100, 3}, [&](auto i) {
        T::If(
            i > 7, [] { T::loop_break(); }, [&] { sum += i; });
      });
      const T::Expr before = sum;
      T::While([&] { return sum > 10; }, [&] { sum /= b; });
      T::Expr unrolled = 0;
      for (int step = 1; step <= 3; ++step) unrolled = T::let("part", unrolled + sum * step);
      T::unroll(b, [&](auto i) { sum = sum - i; });
      for (const T::Expr& value : T::Exprs{before, unrolled, sum}) put(value);
      T::device_assert(a != 0, "a is zero");
    });
  });
  const tegula::Kernel kernel = tegula::compile(program, {.target = "cpu", .out_idx = {-1}});
  Floats got = values_of(kernel({-7, 2}).at(0));
  got.resize(24);
  EXPECT_EQ(got, (Floats{-3, -1, -4, 1, -3, -3.5, -21, 11, 10, 3, 3, 2, 5, 116, 65504, 1, 1, 2, 5, 5, 15, 112, 42, 6}));
  EXPECT_THROW(kernel({0, 2}), tegula::Error);
}

TEST_F(Api, TileOperationsAgreeWithPlainLoops) {
  constexpr int kSide = 32;
  const T::Program program = T::prim_func("tiles", [&] {
    auto X = T::Tensor("X", {2, kSide, kSide}, T::float32);
    auto Out = T::Tensor("Out", {4, kSide}, T::float32);
    auto products = T::alloc_global("products", {kSide, kSide}, T::float32);
    T::Kernel({1}, 64, [&](auto) {
      auto a = T::alloc_shared("a", {kSide, kSide}, T::float16), b = T::alloc_shared("b", a.shape(), T::float16);
      auto c = T::alloc_fragment("c", a.shape(), T::float32);
      T::copy(X(0, T::Slice(), T::Slice(0, kSide)), a);
      T::transpose(X(1, T::Slice(), T::Slice()), b);
      T::gemm(a, b, c, {.transpose_B = true, .clear_accum = true});
      T::copy(c, products);
      T::fill(T::view(Out, {4 * kSide}, T::float32), 1);
    });
    T::Kernel({1}, 32, [&](auto) {
      auto c = T::alloc_fragment("c", {kSide, kSide}, T::float32), row = T::alloc_fragment("row", {kSide}, T::float32);
      T::copy(products, c);
      T::reduce_max(c, row);
      T::copy(row, Out(0, 0));
      T::reduce_min(c, row, {.dim = 0});
      T::reduce_sum(c, row, {.clear = false});
      T::atomic_add(Out(1, T::Slice()), row);
      T::cumsum(row, row);
      T::copy(row, Out(2, T::Slice()));
      T::Parallel({kSide, kSide}, [&](auto i, auto j) { T::atomic_max(Out(3, j), c(i, j)); });
    });
  });

  Floats x = counting(2 * kSide * kSide), expected(4 * kSide, 1), least(kSide, HUGE_VALF), sums(kSide);
  for (float& value : x) value = std::fmod(value * value, 11) - 5;
  std::fill_n(expected.begin(), kSide, -HUGE_VALF);
  for (int at = 0; at < kSide * kSide; ++at) {
    const int i = at / kSide, j = at % kSide;
    float product = 0;
    for (int k = 0; k < kSide; ++k) product += x[i * kSide + k] * x[(kSide + k) * kSide + j];
    expected[i] = std::max(expected[i], product);
    expected[3 * kSide + j] = std::max(expected[3 * kSide + j], product);
    least[j] = std::min(least[j], product);
    sums[i] += product;
  }
  for (int i = 0; i < kSide; ++i) expected[kSide + i] += sums[i] += least[i];
  std::partial_sum(sums.begin(), sums.end(), &expected[2 * kSide]);

  for (const bool simulate : {false, true}) {
    const auto kernel =
        tegula::compile(program, {.target = simulate ? "cuda:sm_80" : "cpu", .out_idx = {1}, .simulate = simulate});
    EXPECT_EQ(values_of(kernel({Tensor(x.data(), T::float32, {2, kSide, kSide})}).at(0)), expected);
    EXPECT_EQ(kernel.report().find("mma.sync") != std::string::npos, simulate);
  }
}

// Unlike Python's, these names need not be identifiers.
TEST_F(Api, NamesStayText) {
  const std::string odd = "1 \"a\" */ %s {} \xff\\\n#error\n";
  const tegula::Location where{"a\n#error\n.cpp", 3};
  const T::Program program = T::prim_func(odd, [&] {
    auto n = T::dynamic(odd);
    auto X = T::Tensor("", {n}, T::float32), Y = T::Tensor(odd, {n}, T::float32);
    T::Kernel({1}, 32, [&](auto) {
      auto tile = T::alloc_shared(odd, {32}, T::float32, where);
      T::copy(X(0), tile, where);
      T::device_assert(n > 0, odd, where);
      T::Parallel({32}, [&](auto i) { Y(i) = T::let(odd, tile(31 - i) + 1); });
    });
  });
  const Floats x = counting(32);
  for (const std::string target : {"cpu", "cuda:sm_80", "metal"}) {
    const auto kernel = tegula::compile(program, {.target = target, .out_idx = {1}, .simulate = target != "cpu"});
    EXPECT_EQ(values_of(kernel({Tensor(x.data(), T::float32, {32})}).at(0)).at(2), 30) << target;
  }
}

TEST_F(Api, MistakesNameTheirOwnLine) {
  using Buffer = T::Buffer;
  const auto refuses = [](int line, const char* words, const std::function<void(Buffer, Buffer)>& body) {
    expect_error(line, words, [&] { in_block(body); });
  };
  refuses(__LINE__, "`tile`", [](Buffer, Buffer tile) { tile(16, 0) = 1; });
  refuses(__LINE__, "`X`", [](Buffer X, Buffer) { X(0, 0); });
  refuses(__LINE__, "bitwise operators take integers", [](Buffer X, Buffer) { X(0) & 1; });
  refuses(__LINE__, "divided by zero", [](Buffer, Buffer) { T::get_thread_binding() / 0; });
  refuses(__LINE__, "`X`", [](Buffer X, Buffer tile) { T::gemm(tile, X, tile); });
  refuses(__LINE__, "inside T.Parallel", [](Buffer, Buffer a) { T::Parallel({4}, [&](auto) { T::gemm(a, a, a); }); });
  refuses(__LINE__, "no function T.sine", [](Buffer, Buffer) { T::call("sine", {1}); });
  refuses(__LINE__, "outside T.Kernel", [](Buffer, Buffer) { T::Scalar("late", T::int32); });
  refuses(__LINE__ + 3, "T::alloc_var makes a scalar", [](Buffer, Buffer) {
    T::Expr sum = 0;
    T::serial(4, [&](auto) {  // The loop is traced once, so this could not count.
      sum = sum + 1;
    });
  });
  refuses(__LINE__ + 2, "cannot go on after an error", [](Buffer X, Buffer) {
    EXPECT_THROW(X(0, 0), tegula::Error);
    T::clear(X);
  });
  EXPECT_ERROR("inside the body of T::prim_func", T::alloc_shared("lost", {4}, T::float32));
  EXPECT_NE(in_block([](Buffer X, Buffer) { T::clear(X); }).text().find("X"), std::string::npos);
}

}  // namespace
