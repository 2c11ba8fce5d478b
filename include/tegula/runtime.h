// Loads and launches kernels. Link the CMake target tegula::runtime, which has no compiler in it.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace tegula::v1 {

namespace detail {
struct Access;
}

/// A mistake in a program or in a call. The message starts with the file and the line that made it.
class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

/// A feature or resource that the target or the machine lacks.
class __attribute__((visibility("default"))) UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// A line of your program. Functions take their caller's by default, and a helper of yours may pass on its own
/// caller's.
struct Location {
  const char* file = "";
  int line = 0;

  static constexpr Location here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

/// An element type. A tensor of a 4-bit type is passed as UInt8: two elements to a byte, low half first.
enum class DType : uint8_t {
  Bool,
  Int4,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float4E2M1,
  Float8E4M3,
  Float8E5M2,
  Float8E8M0,
  Float16,
  BFloat16,
  Float32,
  Float64,
  UInt4,
  Float8E4M3Fnuz,
  Float8E5M2Fnuz,
};

/// Where a tensor's memory is.
struct Device {
  enum class Kind : uint8_t { Host, Cuda, Vulkan, Hip };

  Kind kind = Kind::Host;
  int index = 0;

  static constexpr Device host() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::Cuda, index}; }
  static constexpr Device hip(int index = 0) { return {Kind::Hip, index}; }
  /// The process's one Vulkan device. Only Tegula allocates there: use Tensor::to or Tensor::empty.
  static constexpr Device vulkan() { return {Kind::Vulkan}; }
  bool operator==(const Device&) const = default;
};

/// A view of your memory, or a share in memory that Tegula allocated. Copying a Tensor copies no elements.
class Tensor {
 public:
  using Shape = std::vector<int64_t>;

  /// A dense row-major view. `data` must be good until the kernels that are given it have finished.
  Tensor(void* data, DType type, Shape shape, Device device = {}, Location where = Location::here());
  /// The same, read-only.
  Tensor(const void* data, DType type, Shape shape, Device device = {}, Location where = Location::here());
  /// New uninitialised memory, freed with the last copy of the Tensor.
  static Tensor empty(DType type, Shape shape, Device device = {}, Location where = Location::here());

  /// This view with other strides, which count elements.
  Tensor with_strides(Shape strides, Location where = Location::here()) const;
  /// This tensor if it is on `device`; else a copy, made before this returns. It copies from the host, or to the host
  /// from memory that Tegula allocated, after the work in CUDA's default stream.
  Tensor to(Device device, Location where = Location::here()) const;

  /// The first element's address on its device. `Element` is not checked.
  template <class Element = void>
  Element* data() const {
    return static_cast<Element*>(data_);
  }
  DType type() const { return type_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  Device device() const { return device_; }

 private:
  friend detail::Access;
  struct Memory;

  void* data_;
  DType type_;
  Shape shape_, strides_;
  Device device_;
  bool read_only_ = false;
  std::shared_ptr<const Memory> memory_;
};

/// What a call gives for one parameter: a tensor or a number.
class Argument {
 public:
  Argument(Tensor tensor) : value_(std::move(tensor)) {}
  Argument(std::signed_integral auto number) : value_(static_cast<int64_t>(number)) {}
  Argument(std::unsigned_integral auto number) : value_(static_cast<uint64_t>(number)) {}
  Argument(std::floating_point auto number) : value_(static_cast<double>(number)) {}

 private:
  friend detail::Access;
  std::variant<int64_t, uint64_t, double, Tensor> value_;
};

/// A kernel, made by `compile` or `load`. Copies share it, and any number of threads may call it at once.
class Kernel {
 public:
  /// Checks the arguments and runs. Dynamic sizes are read from the tensors.
  ///
  /// Give an argument for every parameter; or leave out all those of `out_idx`, which are then allocated on the inputs'
  /// device and returned. On a CUDA GPU the work joins `stream`, a cudaStream_t, and the call waits only if its tensors
  /// are on the host.
  std::vector<Tensor> operator()(const std::vector<Argument>& arguments, void* stream = nullptr,
                                 Location where = Location::here()) const;

  /// Exports it to one file, for `load` here or in Python. A simulated kernel is saved for the real device.
  void save(const std::string& path, Location where = Location::here()) const;

  /// The device on which tensors need no copy.
  Device device(Location where = Location::here()) const;
  /// The target in full, such as "cuda:sm_90a".
  std::string target() const;
  /// The generated code.
  std::string source() const;
  /// What the compiler chose and why, as text to read.
  std::string report() const;

 private:
  friend detail::Access;
  struct State;
  explicit Kernel(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// Opens a file that a kernel's `save` wrote, and compiles nothing. The file holds code: load only what you trust.
Kernel load(const std::string& path, Location where = Location::here());

}  // namespace tegula::v1

// Tegula's own sources have other things of these names.
#ifndef TEGULA_IMPLEMENTATION
namespace tegula {
using namespace v1;
}
#endif
