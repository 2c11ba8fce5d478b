#pragma once

// The binary interface of DLPack 1.x (https://dmlc.github.io/dlpack), as far as a consumer needs it.

#include <cstdint>

namespace tegula::dlpack {

constexpr uint32_t kMajorVersion = 1;

enum class DeviceKind : int32_t {
  Host = 1,
  Cuda = 2,
  CudaPinnedHost = 3,
  Rocm = 10,
  RocmPinnedHost = 11,
  CudaManaged = 13
};

enum class TypeCode : uint8_t {
  Int = 0,
  UInt = 1,
  Float = 2,
  BFloat = 4,
  Complex = 5,
  Bool = 6,
  Float8E4M3 = 10,
  Float8E4M3Fnuz = 11,
  Float8E5M2 = 12,
  Float8E5M2Fnuz = 13,
  Float8E8M0 = 14,
  Float4E2M1 = 17,
};

struct Tensor {
  void* data;
  DeviceKind device_kind;
  int32_t device_index;
  int32_t rank;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;  ///< In elements; null if dense and row-major.
  uint64_t byte_offset;
};

/// What a capsule named "dltensor_versioned" holds. One named "dltensor" starts with a Tensor.
struct VersionedTensor {
  static constexpr uint64_t kReadOnly = 1;
  static constexpr uint64_t kIsCopy = 2;
  static constexpr uint64_t kIsPadded = 4;  ///< Elements narrower than a byte take a whole one.

  uint32_t major_version;
  uint32_t minor_version;
  void* owner;
  void (*release)(VersionedTensor* self);
  uint64_t flags;
  Tensor tensor;
};

/// What a type's `__dlpack_c_exchange_api__` holds. Each function returns 0, or sets a Python exception.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeApi* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*borrow)(void* object, Tensor* tensor);  ///< May be null.
  int (*current_stream)(DeviceKind kind, int32_t index, void** stream);
};

}  // namespace tegula::dlpack
