#include "bindings/arguments.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "bindings/dlpack.h"
#include "runtime/gpus.h"
#include "support/error.h"

namespace tegula {
namespace {

namespace nb = nanobind;
using Kind = Argument::Kind;

/// Python objects that every call needs. They are made at the first call and never freed.
struct Constants {
  static nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }
  static nb::handle from_numpy(const char* name) {
    return nb::object(nb::module_::import_("numpy").attr(name)).release();
  }

  /// Importing may release the GIL, and a guarded static would then deadlock with another thread's first call.
  static const Constants& get() {
    static const Constants* constants = nullptr;
    if (constants == nullptr) constants = new Constants;
    return *constants;
  }

  nb::handle array_type = from_numpy("ndarray");
  nb::handle scalar_type = from_numpy("generic");
  nb::handle array_struct = interned("__array_struct__");
  nb::handle dtype = interned("dtype");
  nb::handle element_types = nb::dict().release();  ///< From NumPy's dtypes to DType, or to a description.
};

bool is_instance(nb::handle object, nb::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

/// None if nothing has imported the module.
nb::object imported(const char* name) {
  const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), name);
  return module ? nb::borrow(module) : nb::none();
}

bool belongs_to(nb::handle object, const char* module, const char* type_name) {
  const nb::object type = nb::getattr(imported(module), type_name, nb::none());
  return type.is_type() && nb::isinstance(object, type);
}

std::string name_of_type(nb::handle object) { return nb::inst_name(object).c_str(); }

Argument unusable(std::string description) { return {.kind = Kind::Other, .description = std::move(description)}; }

Argument unreadable(nb::handle object, const nb::python_error& error) {
  return unusable(text("a {} that cannot share its memory ({})", name_of_type(object), nb::str(error.value()).c_str()));
}

Argument read_integer(nb::handle object) {
  Argument number{.kind = Kind::Number, .is_integer = true};
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  uint64_t large = 0;
  if (overflow == 0) {
    number.integer = value;
    number.real = static_cast<double>(value);
    return number;
  }
  if (nb::try_cast(object, large)) {
    number.integer = large;
  } else {
    number.description = "an integer of more than 64 bits";
  }
  number.real = PyLong_AsDouble(object.ptr());
  if (PyErr_Occurred() == nullptr) return number;
  PyErr_Clear();
  return unusable("an integer beyond the range of every type");
}

/// What NumPy's `__array_struct__` holds. Unlike DLPack and the buffer protocol, it serves every dtype.
struct ArrayInterface {
  static constexpr int kWritable = 0x400;

  int two;
  int rank;
  char kind;
  int element_bytes;
  int flags;
  const intptr_t* shape;
  const intptr_t* strides;
  void* data;
};

/// The DType, as an int, or else what to call it.
nb::object translate_dtype(nb::handle dtype) {
  const auto name = nb::cast<std::string>(dtype.attr("name"));
  const std::optional<DType> type = dtype_named(name);
  if (!nb::cast<bool>(dtype.attr("isnative"))) return nb::cast(name + " in the other byte order");
  if (type && bits_of(*type) < 8) return nb::cast(name + " with one element to a byte");
  return type ? nb::cast(static_cast<int>(*type)) : nb::cast(name);
}

Argument read_array(nb::handle object, const Constants& constants) {
  const nb::object capsule = object.attr(constants.array_struct);
  const auto* array = static_cast<const ArrayInterface*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  if (array == nullptr) nb::raise_python_error();
  Argument tensor{.kind = Kind::Tensor,
                  .address = reinterpret_cast<uint64_t>(array->data),
                  .element_bytes = array->element_bytes,
                  .shape = Shape(array->shape, array->shape + array->rank),
                  .byte_strides = Shape(array->strides, array->strides + array->rank),
                  .read_only = (array->flags & ArrayInterface::kWritable) == 0};

  const nb::object dtype = object.attr(constants.dtype);
  nb::object type = nb::borrow(PyDict_GetItem(constants.element_types.ptr(), dtype.ptr()));
  if (!type.is_valid()) constants.element_types[dtype] = type = translate_dtype(dtype);
  if (nb::isinstance<nb::int_>(type)) {
    tensor.type = static_cast<DType>(nb::cast<int>(type));
  } else {
    tensor.description = nb::cast<std::string>(type);
  }
  return tensor;
}

std::optional<DType> type_of(const dlpack::Tensor& tensor) {
  using Code = dlpack::TypeCode;
  struct Row {
    Code code;
    DType type;
  };
  static constexpr std::array<Row, 21> kRows{{
      {Code::Float, DType::Float16},
      {Code::Float, DType::Float32},
      {Code::BFloat, DType::BFloat16},
      {Code::Float, DType::Float64},
      {Code::Int, DType::Int4},
      {Code::Int, DType::Int8},
      {Code::Int, DType::Int16},
      {Code::Int, DType::Int32},
      {Code::Int, DType::Int64},
      {Code::UInt, DType::UInt4},
      {Code::UInt, DType::UInt8},
      {Code::UInt, DType::UInt16},
      {Code::UInt, DType::UInt32},
      {Code::UInt, DType::UInt64},
      {Code::Bool, DType::Bool},
      {Code::Float8E4M3, DType::Float8E4M3},
      {Code::Float8E5M2, DType::Float8E5M2},
      {Code::Float8E4M3Fnuz, DType::Float8E4M3Fnuz},
      {Code::Float8E5M2Fnuz, DType::Float8E5M2Fnuz},
      {Code::Float8E8M0, DType::Float8E8M0},
      {Code::Float4E2M1, DType::Float4E2M1},
  }};
  if (tensor.lanes != (tensor.bits < 8 ? 2 : 1)) return std::nullopt;
  for (const Row& row : kRows) {
    if (row.code == tensor.code && bits_of(row.type) == tensor.bits) return row.type;
  }
  return std::nullopt;
}

Device device_of(dlpack::DeviceKind kind, int index) {
  switch (kind) {
    case dlpack::DeviceKind::Host:
    case dlpack::DeviceKind::CudaPinnedHost:
    case dlpack::DeviceKind::RocmPinnedHost: return {};
    case dlpack::DeviceKind::Rocm: return {Device::Kind::Hip, index};
    case dlpack::DeviceKind::Cuda:
    case dlpack::DeviceKind::CudaManaged: return {Device::Kind::Cuda, index};
  }
  return {Device::Kind::Other};
}

/// Fills in an absent argument, in the memory that its lists have.
void read_tensor(const dlpack::Tensor& from, Argument& tensor) {
  tensor.kind = Kind::Tensor;
  tensor.address = reinterpret_cast<uint64_t>(from.data) + from.byte_offset;
  tensor.type = type_of(from);
  tensor.element_bytes = (from.bits * from.lanes + 7) / 8;
  tensor.shape.assign(from.shape, from.shape + from.rank);
  tensor.byte_strides.resize(from.rank);
  tensor.device = device_of(from.device_kind, from.device_index);
  int64_t dense = 1;
  for (int axis = from.rank - 1; axis >= 0; --axis) {
    tensor.byte_strides[axis] =
        saturating_product(from.strides != nullptr ? from.strides[axis] : dense, tensor.element_bytes);
    dense = saturating_product(dense, from.shape[axis]);
  }
  if (!tensor.type) {
    tensor.description =
        from.code == dlpack::TypeCode::Complex
            ? text("complex{}", from.bits)
            : text("DLPack's type {} with {} lanes of {} bits", static_cast<int>(from.code), from.lanes, from.bits);
  }
}

/// What is known of a type of tensor.
struct TensorType {
  nb::handle type;
  bool is_torch = false;
  const dlpack::ExchangeApi* exchange = nullptr;  ///< Only PyTorch's is used: it has no way to say "read-only".
};

TensorType last_type;

TensorType describe_type(nb::handle type) {
  if (last_type.type.is(type)) return last_type;
  TensorType found{.type = type};
  const nb::object base = nb::getattr(imported("torch"), "Tensor", nb::none());
  found.is_torch = base.is_type() && PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(type.ptr()),
                                                      reinterpret_cast<PyTypeObject*>(base.ptr())) != 0;
  const nb::object capsule = found.is_torch ? nb::getattr(type, "__dlpack_c_exchange_api__", nb::none()) : nb::none();
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    const auto* api =
        static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    while (api != nullptr && api->major_version != dlpack::kMajorVersion) api = api->older;
    if (api != nullptr && api->borrow != nullptr) found.exchange = api;
  }
  // The remembered type is kept alive, so that no other can take its address.
  type.inc_ref();
  std::exchange(last_type, found).type.dec_ref();
  return found;
}

bool is_known_as_torch(nb::handle object) { return last_type.is_torch && last_type.type.is(object.type()); }

/// Calls `__dlpack__`, in the way of DLPack 1.0 if the producer knows it.
nb::object export_capsule(nb::handle object, nb::handle stream) {
  try {
    return object.attr("__dlpack__")(nb::arg("stream") = stream,
                                     nb::arg("max_version") = nb::make_tuple(dlpack::kMajorVersion, 1));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return object.attr("__dlpack__")(nb::arg("stream") = stream);
}

Argument read_capsule(nb::handle capsule) {
  Argument tensor;
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    read_tensor(*static_cast<const dlpack::Tensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor")), tensor);
    return tensor;
  }
  const auto* owned =
      static_cast<const dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (owned == nullptr) nb::raise_python_error();
  if (owned->major_version != dlpack::kMajorVersion)
    return unusable(text("an array of DLPack {}", owned->major_version));
  if (owned->tensor.bits < 8 && (owned->flags & dlpack::VersionedTensor::kIsPadded) != 0)
    return unusable("an array with one element to a byte");
  read_tensor(owned->tensor, tensor);
  tensor.read_only = (owned->flags & (dlpack::VersionedTensor::kReadOnly | dlpack::VersionedTensor::kIsCopy)) != 0;
  return tensor;
}

/// Those of an earlier call, whose memory the next takes over. The GIL guards them, and they are never freed.
std::vector<Argument>& spare_arguments() {
  static auto* const spare = new std::vector<Argument>;
  return *spare;
}

/// Makes it absent, and keeps the lists' memory.
void reset(Argument& argument) {
  Shape shape = std::move(argument.shape);
  Shape byte_strides = std::move(argument.byte_strides);
  shape.clear();
  byte_strides.clear();
  std::destroy_at(&argument);
  new (&argument) Argument{.shape = std::move(shape), .byte_strides = std::move(byte_strides)};
}

}  // namespace

CallArguments::~CallArguments() { spare_arguments() = std::move(arguments_); }

CallArguments::CallArguments(std::span<const nb::handle> objects) : arguments_(std::move(spare_arguments())) {
  arguments_.resize(objects.size());
  std::optional<Torch::WithoutModes> without_modes;
  for (size_t index = 0; index < objects.size(); ++index) {
    reset(arguments_[index]);
    if (!objects[index] || !read_directly(objects[index], arguments_[index])) continue;
    if (arguments_[index].kind != Kind::Tensor) continue;
    if (!is_known_as_torch(objects[index]) && is_instance(objects[index], Constants::get().array_type)) continue;
    if (!without_modes) without_modes.emplace(*(torch_ = &Torch::get()));
    check_torch(objects[index], arguments_[index]);
  }
  // Other arrays come last, since they must be told which stream will use them.
  const auto is_left = [&](size_t index) { return objects[index] && arguments_[index].kind == Kind::Absent; };
  for (size_t index = 0; index < objects.size(); ++index) {
    if (is_left(index)) join_cupy(objects[index]);
  }
  for (size_t index = 0; index < objects.size(); ++index) {
    if (is_left(index)) read_exported(objects[index], arguments_[index]);
  }
}

void CallArguments::check_torch(nb::handle object, Argument& argument) try {
  any_needs_gradient_ = any_needs_gradient_ || torch_->needs_gradient(object);
  if (torch_->is_negated(object)) {
    argument = unusable("a view whose negation is pending (call resolve_neg() on it)");
  } else if (argument.device.kind != Device::Kind::Other && !torch_->is_stored(object, argument)) {
    argument = unusable("one whose storage has been freed, or is too small for its shape");
  }
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
  argument = unreadable(object, error);
}

void CallArguments::supply(size_t index, nb::handle object) {
  if (!read_directly(object, arguments_[index])) read_exported(object, arguments_[index]);
  arguments_[index].read_only = false;  // Nothing else has seen it yet.
}

void CallArguments::view_as(const std::vector<Argument>& views, size_t results) {
  const auto numbers = std::ssize(views) - std::ssize(arguments_);
  arguments_.insert(arguments_.end() - static_cast<int64_t>(results), numbers, Argument{});
  for (size_t index = 0; index < views.size(); ++index) {
    const uint64_t address = arguments_[index].address;
    (arguments_[index] = views[index]).address = address;
  }
}

Allocator CallArguments::allocator() {
  if (!on_torch_gpu_) return {};
  return [this](size_t bytes) {
    const nb::gil_scoped_acquire with_gil;
    const Torch& torch = Torch::get();
    const nb::tuple shape = nb::make_tuple(std::max<size_t>(bytes, 1));
    const nb::tuple blueprint = torch.blueprint(on_torch_gpu_, shape, nb::make_tuple(1), name_of(DType::UInt8));
    return torch.address_of(kept_.emplace_back(torch.allocate(blueprint, torch_gpu_)));
  };
}

void CallArguments::finish(std::string_view kernel) const {
  if (!must_wait_) return;
  const auto on_gpu = std::ranges::find_if(arguments_, [](const Argument& one) { return one.device.has_streams(); });
  if (on_gpu != arguments_.end()) find_gpu(on_gpu->device).wait(stream(), kernel);
}

void CallArguments::join_cupy(nb::handle object) {
  if (!belongs_to(object, "cupy", "ndarray")) return;
  const int index = nb::cast<int>(object.attr("device").attr("id"));
  void* own =
      PyLong_AsVoidPtr(nb::object(imported("cupy").attr("cuda").attr("get_current_stream")(index).attr("ptr")).ptr());
  if (!stream_) stream_ = own;
  if (stream_ != own) must_wait_ = true;
}

void CallArguments::read_torch(nb::handle object, Argument& argument) {
  const TensorType type = describe_type(object.type());
  if (type.exchange != nullptr) {
    dlpack::Tensor tensor{};
    if (type.exchange->borrow(object.ptr(), &tensor) != 0) nb::raise_python_error();
    read_tensor(tensor, argument);
    if (!stream_ && argument.device.has_streams() &&
        type.exchange->current_stream(tensor.device_kind, tensor.device_index, &stream_.emplace()) != 0) {
      nb::raise_python_error();
    }
  } else {
    const nb::object torch = nb::module_::import_("torch");
    argument =
        read_capsule(kept_.emplace_back(torch.attr("utils").attr("dlpack").attr("to_dlpack")(object.attr("detach")())));
    if (!stream_ && argument.device.has_streams()) {
      const nb::object stream = torch.attr("cuda").attr("current_stream")(argument.device.index);
      stream_ = PyLong_AsVoidPtr(nb::object(stream.attr("cuda_stream")).ptr());
    }
  }
  if (!argument.device.has_streams()) return;
  on_torch_gpu_ = object;
  torch_gpu_ = argument.device;
}

bool CallArguments::read_directly(nb::handle object, Argument& argument) try {
  const Constants& constants = Constants::get();
  if (is_known_as_torch(object)) {
    read_torch(object, argument);
  } else if (PyLong_Check(object.ptr())) {
    argument = read_integer(object);
  } else if (object.is_none()) {
    argument = {.kind = Kind::None, .description = "None"};
  } else if (PyFloat_Check(object.ptr())) {
    argument = {.kind = Kind::Number, .real = PyFloat_AsDouble(object.ptr())};
  } else if (is_instance(object, constants.array_type)) {
    argument = read_array(object, constants);
  } else if (is_instance(object, constants.scalar_type)) {
    const nb::object plain = object.attr("item")();
    if (PyLong_Check(plain.ptr()) || PyFloat_Check(plain.ptr())) return read_directly(plain, argument);
    if (belongs_to(object, "numpy", "longdouble")) return read_directly(nb::float_(object), argument);
    argument = unusable(text("an object of type {}", name_of_type(object)));
  } else {
    if (!describe_type(object.type()).is_torch) return false;
    read_torch(object, argument);
  }
  return true;
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
  argument = unreadable(object, error);
  return true;
}

void CallArguments::read_exported(nb::handle object, Argument& argument) try {
  // A DeviceArray: a host array with its shape and type but no elements of its own, and the memory if it has any.
  if (nb::hasattr(object, "_device_view")) {
    const nb::object view = object.attr("_device_view");
    argument = read_array(view[0], Constants::get());
    if (const auto* block = nb::cast<const DeviceBlock*>(view[1])) {
      argument.address = block->address();
      argument.device = block->device();
    }
    return;
  }
  if (!nb::hasattr(object, "__dlpack__") || !nb::hasattr(object, "__dlpack_device__")) {
    argument = unusable(text("an object of type {}", name_of_type(object)));
    return;
  }
  const auto kind = static_cast<dlpack::DeviceKind>(nb::cast<int>(nb::int_(object.attr("__dlpack_device__")()[0])));
  nb::object user = nb::none();
  if (const Device device = device_of(kind, 0); device.has_streams()) {
    const uintptr_t usual = device.kind == Device::Kind::Cuda ? 1 : 0;  // DLPack's number for the default stream.
    user = nb::int_(std::max(usual, reinterpret_cast<uintptr_t>(stream())));
  }
  argument = read_capsule(kept_.emplace_back(export_capsule(object, user)));
  if (!belongs_to(object, "jax", "Array")) return;
  // JAX's arrays are immutable, though its older capsules do not say so, and no work can be added to its streams.
  argument.read_only = true;
  if (argument.device.has_streams()) must_wait_ = true;
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
  argument = unreadable(object, error);
}

}  // namespace tegula
