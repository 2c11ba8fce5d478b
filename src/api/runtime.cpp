// Tensors and kernels. With src/runtime and what lies below it, this is the library that has no compiler.
#include <algorithm>
#include <cstdlib>

#include "api/boundary.h"
#include "runtime/export/loaded_kernel.h"
#include "runtime/gpus.h"
#include "runtime/staging.h"
#include "support/report_text.h"

namespace tegula::v1 {
namespace {

constexpr size_t kAlignment = Artifact::kWorkspaceAlignment;

/// In the order of the public enumeration, which never changes.
constexpr std::array kTypeNames{
    "bool",    "int4",     "int8",    "int16",         "int32",         "int64",           "uint8",
    "uint16",  "uint32",   "uint64",  "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2",     "float8_e8m0fnu",
    "float16", "bfloat16", "float32", "float64",       "uint4",         "float8_e4m3fnuz", "float8_e5m2fnuz"};

DType external(tegula::DType type) {
  return static_cast<DType>(std::ranges::find(kTypeNames, name_of(type)) - kTypeNames.begin());
}

Device external(const tegula::Device& device) {
  if (device.kind == tegula::Device::Kind::Cuda) return Device::cuda(device.index);
  if (device.kind == tegula::Device::Kind::Hip) return Device::hip(device.index);
  return device.kind == tegula::Device::Kind::Vulkan ? Device::vulkan() : Device::host();
}

/// Refuses a tensor whose last byte cannot be counted.
void check_reach(const Shape& shape, const Shape& strides) {
  constexpr __int128 kMostElements = INT64_MAX / 16;
  __int128 reach = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 0) throw tegula::Error({}, "axis {} of a tensor has the negative extent {}", axis, shape[axis]);
    reach += std::max<int64_t>(shape[axis], 1) * (strides[axis] < 0 ? -__int128{strides[axis]} : strides[axis]);
    if (reach > kMostElements) throw tegula::Error({}, "a tensor is larger than any memory");
  }
}

/// Whether the first line has "file:12: " in it.
bool has_location(std::string_view message) {
  const std::string_view line = message.substr(0, message.find('\n'));
  for (size_t end = line.find(": ", 1); end != std::string_view::npos; end = line.find(": ", end + 1)) {
    const size_t colon = line.find_last_not_of("0123456789", end - 1);
    if (colon < end - 1 && line[colon] == ':') return true;
  }
  return false;
}

}  // namespace

tegula::DType internal(DType type) {
  static const auto types = [] {
    std::array<tegula::DType, kTypeNames.size()> all{};
    std::ranges::transform(kTypeNames, all.begin(), [](const char* name) { return dtype_named(name).value(); });
    return all;
  }();
  const auto index = static_cast<size_t>(type);
  if (index >= types.size()) throw tegula::Error({}, "{} is not a DType", index);
  return types[index];
}

tegula::Device internal(Device device) {
  using Kind = tegula::Device::Kind;
  if (device.kind == Device::Kind::Cuda) return {Kind::Cuda, device.index};
  if (device.kind == Device::Kind::Hip) return {Kind::Hip, device.index};
  return {device.kind == Device::Kind::Host ? Kind::Host : Kind::Vulkan};
}

SourceLocation internal(Location where) {
  thread_local std::shared_ptr<const std::string> file;
  if (where.file == nullptr || where.line == 0) return {};
  if (!file || *file != where.file) file = std::make_shared<const std::string>(where.file);
  return {file, where.line};
}

void rethrow(const tegula::Error& error, Location where) {
  const tegula::Error located(has_location(error.what()) ? SourceLocation() : internal(where), "{}", error.what());
  if (dynamic_cast<const tegula::UnsupportedError*>(&error) != nullptr) throw UnsupportedError(located.what());
  throw Error(located.what());
}

struct Tensor::Memory {
  std::unique_ptr<void, void (*)(void*)> host{nullptr, std::free};
  std::unique_ptr<DeviceBlock> block;
  ByteRange range;
};

Tensor::Tensor(void* data, DType type, Shape shape, Device device, Location where)
    : data_(data), type_(type), shape_(std::move(shape)), strides_(shape_.size()), device_(device) {
  for (auto axis = shape_.begin(); axis != shape_.end(); ++axis) {
    strides_[axis - shape_.begin()] = volume({axis + 1, shape_.end()});
  }
  guarded(where, [&] {
    internal(type_);
    check_reach(shape_, strides_);
  });
}

Tensor::Tensor(const void* data, DType type, Shape shape, Device device, Location where)
    : Tensor(const_cast<void*>(data), type, std::move(shape), device, where) {
  read_only_ = true;
}

Tensor Tensor::empty(DType type, Shape shape, Device device, Location where) {
  const Tensor model(static_cast<void*>(nullptr), type, std::move(shape), device, where);
  return guarded(where, [&] { return Access::allocate(model, device); });
}

Tensor Tensor::with_strides(Shape strides, Location where) const {
  return guarded(where, [&] {
    if (strides.size() != shape_.size()) {
      throw tegula::Error({}, "a tensor of rank {} cannot have {} strides", shape_.size(), strides.size());
    }
    check_reach(shape_, strides);
    Tensor view = *this;
    view.strides_ = std::move(strides);
    const ByteRange range = Access::internal(view).span();
    if (memory_ && (range.first < memory_->range.first || range.last > memory_->range.last)) {
      throw tegula::Error({}, "these strides reach outside the tensor's memory");
    }
    return view;
  });
}

Tensor Tensor::to(Device device, Location where) const {
  if (internal(device) == internal(device_)) return *this;
  return guarded(where, [&] {
    const tegula::Argument own = Access::internal(*this);
    if (data_ == nullptr && !own.is_empty()) throw tegula::Error({}, "the tensor's address is null");
    if (device_.kind == Device::Kind::Host) return Access::allocate(*this, device, host_pointer(own.span().first));
    if (!memory_) {
      throw tegula::UnsupportedError({}, "Tensor::to cannot read memory on {} that Tegula did not allocate",
                                     to_string(own.device))
          .hint("copy it with cudaMemcpy");
    }
    // A block is read whole, and this view may reach less of it.
    Tensor copy = *this;
    const auto bytes = static_cast<int64_t>(memory_->range.last - memory_->range.first);
    const Tensor whole = empty(DType::UInt8, {bytes}, Device::host(), where);
    memory_->block->read(whole.data_);
    copy.data_ = whole.data<char>() + (own.address - memory_->range.first);
    copy.device_ = Device::host();
    copy.memory_ = whole.memory_;
    return copy.to(device, where);
  });
}

Tensor Access::allocate(Tensor model, Device device, const void* contents) {
  const tegula::Argument own = internal(model);
  const ByteRange range = own.span();
  const size_t bytes = range.last - range.first;
  auto memory = std::make_shared<Tensor::Memory>();
  if (device.kind == Device::Kind::Host) {
    memory->host.reset(std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment));
    if (!memory->host) throw tegula::UnsupportedError({}, "out of memory: a tensor needs {} bytes", bytes);
  } else {
    memory->block = find_gpu(v1::internal(device)).allocate(bytes, contents);
  }
  const uint64_t first = memory->block ? memory->block->address() : reinterpret_cast<uint64_t>(memory->host.get());
  memory->range = {first, first + bytes};
  model.data_ = host_pointer(first + (own.address - range.first));
  model.device_ = device;
  model.read_only_ = false;
  model.memory_ = std::move(memory);
  return model;
}

tegula::Argument Access::internal(const Tensor& tensor) {
  const tegula::DType type = v1::internal(tensor.type_);
  tegula::Argument argument{.kind = tegula::Argument::Kind::Tensor,
                            .address = reinterpret_cast<uint64_t>(tensor.data_),
                            .type = type,
                            .element_bytes = bytes_of(type),
                            .shape = tensor.shape_,
                            .byte_strides = tensor.strides_,
                            .device = v1::internal(tensor.device_),
                            .read_only = tensor.read_only_};
  for (int64_t& stride : argument.byte_strides) stride *= argument.element_bytes;
  return argument;
}

tegula::Argument Access::internal(const Argument& argument) {
  const auto convert = []<class Value>(const Value& value) -> tegula::Argument {
    if constexpr (std::is_same_v<Value, Tensor>) {
      return internal(value);
    } else {
      tegula::Argument number{.kind = tegula::Argument::Kind::Number, .real = static_cast<double>(value)};
      number.is_integer = std::is_integral_v<Value>;
      if constexpr (std::is_integral_v<Value>) number.integer = value;
      return number;
    }
  };
  return std::visit(convert, argument.value_);
}

Kernel Access::kernel(std::unique_ptr<Executable> executable, std::string remark) {
  return make<Kernel>(Kernel::State{std::move(executable), std::move(remark)});
}

std::vector<Tensor> Kernel::operator()(const std::vector<Argument>& arguments, void* stream, Location where) const {
  return guarded(where, [&] {
    Executable& kernel = *state_->executable;
    const Artifact& artifact = kernel.artifact();
    const std::vector<size_t>& outputs = kernel.outputs();
    std::vector<tegula::Argument> all(artifact.parameters.size());
    const bool allocates = arguments.size() != all.size();
    if (allocates && arguments.size() != all.size() - outputs.size()) {
      throw tegula::Error({}, "{}() takes {} arguments{}, but got {}", artifact.name, all.size(),
                          outputs.empty() ? "" : text(", or {} without its outputs", all.size() - outputs.size()),
                          arguments.size());
    }
    for (size_t index = 0, next = 0; index < all.size(); ++index) {
      if (!allocates || std::ranges::count(outputs, index) == 0) all[index] = Access::internal(arguments[next++]);
    }

    std::vector<Tensor> results;
    if (allocates) {
      const Binding binding = bind_arguments(artifact, all);
      for (const size_t index : outputs) {
        tegula::Argument wanted = tensor_for(artifact.parameters[index], binding.symbols);
        for (int64_t& stride : wanted.byte_strides) stride /= wanted.element_bytes;
        const Tensor model(static_cast<void*>(nullptr), external(wanted.type.value()), wanted.shape, {}, where);
        results.push_back(Access::allocate(model.with_strides(wanted.byte_strides, where), external(binding.device)));
        all[index] = Access::internal(results.back());
      }
    }
    kernel.run(all, stream);
    return results;
  });
}

void Kernel::save(const std::string& path, Location where) const {
  guarded(where, [&] { write_bundle(state_->executable->bundle(), path); });
}

Device Kernel::device(Location where) const {
  if (target().starts_with("vulkan")) return Device::vulkan();
  return guarded(where, [&] { return external(state_->executable->device()); });
}

std::string Kernel::target() const { return state_->executable->artifact().target; }
std::string Kernel::source() const { return state_->executable->artifact().source; }
std::string Kernel::report() const { return to_string(state_->executable->report()) + state_->remark; }

Kernel load(const std::string& path, Location where) {
  return guarded(where, [&] { return Access::kernel(std::make_unique<LoadedKernel>(path)); });
}

}  // namespace tegula::v1
