// Repeats a call that Python has worked out once: the same kernel, on the same views of other tensors of PyTorch's.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include "bindings/arguments.h"
#include "bindings/parts.h"
#include "runtime/executable.h"

namespace tegula {
namespace {

/// One call of a kernel whose parameters are some arrays, then numbers, then the results.
struct Shortcut {
  nb::object owner;  ///< Keeps the kernel.
  Executable* kernel = nullptr;
  std::vector<Argument> arguments;  ///< Only their addresses change.
  std::vector<nb::tuple> results;   ///< The blueprint of each.
};

/// All that can decide the kernel and the views, besides the caller's options.
nb::bytes signature_of(std::span<const Argument> arrays) {
  constexpr size_t kUsualBytes = 512;
  std::string bytes;
  bytes.reserve(kUsualBytes);
  const auto add = [&](int64_t number) { bytes.append(reinterpret_cast<const char*>(&number), sizeof(number)); };
  for (const Argument& array : arrays) {
    add(static_cast<int64_t>(array.kind));
    if (array.kind != Argument::Kind::Tensor) continue;
    add(array.type ? static_cast<int64_t>(*array.type) : -1);
    add(static_cast<int64_t>(array.device.kind) << 32 | array.device.index);
    add(static_cast<int64_t>(array.address % sizeof(int64_t)));
    add(std::ssize(array.shape));
    std::ranges::for_each(array.shape, add);
    std::ranges::for_each(array.byte_strides, add);
  }
  for (const char* variable : {"TEGULA_TARGET", "TEGULA_SIMULATE"}) {
    const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): Python changes it under the GIL.
    bytes.append(value != nullptr ? value : "").push_back('\0');
  }
  return as_bytes(bytes);
}

/// Empty unless each is None or a tensor of PyTorch's.
std::vector<nb::handle> torch_objects(const nb::tuple& arrays) {
  std::vector<nb::handle> objects;
  objects.reserve(2 * arrays.size());  // Results follow.
  for (const nb::handle array : arrays) {
    if (!array.is_none() && !Torch::get().is_tensor(array)) return {};
    objects.push_back(array);
  }
  return objects;
}

/// Those of one operation. Its caller sees to autograd and to PyTorch's tracers.
class Shortcuts {
 public:
  /// `all` has an object for every parameter. Nothing is kept if one of them is a copy of its array.
  void add(nb::handle options, const nb::tuple& arrays, const nb::object& owner, const nb::tuple& all,
           const std::vector<Shape>& shapes) {
    constexpr size_t kMostShortcuts = 4096;
    const std::vector<nb::handle> objects = torch_objects(arrays);
    if (objects.empty()) return;
    std::vector<nb::handle> every;
    for (const nb::handle object : all) every.push_back(object);
    const CallArguments given(objects);
    Shortcut shortcut{owner, &nb::cast<Executable&>(owner), CallArguments(every).arguments()};
    for (size_t index = 0; index < objects.size(); ++index) {
      const Argument& array = given.arguments()[index];
      if (array.address != shortcut.arguments[index].address || array.is_empty()) return;
    }
    for (const Shape& shape : shapes) {
      Shape strides(shape.size(), 1);
      for (size_t axis = shape.size(); axis > 1; --axis)
        strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(shape[axis - 1], 1);
      const Argument& result = shortcut.arguments[every.size() - shapes.size() + shortcut.results.size()];
      shortcut.results.push_back(Torch::get().blueprint(objects.front(), nb::tuple(nb::cast(shape)),
                                                        nb::tuple(nb::cast(strides)), name_of(result.type.value())));
    }
    if (known_.size() >= kMostShortcuts) known_.clear();
    results_ = shapes.size();
    known_[nb::make_tuple(options, signature_of(given.arguments()))] = nb::cast(std::move(shortcut));
  }

  /// The results, several as a list; None if there is no shortcut for this call.
  nb::object run(nb::handle options, const nb::tuple& arrays) const {
    std::vector<nb::handle> objects = known_.empty() ? std::vector<nb::handle>() : torch_objects(arrays);
    if (objects.empty()) return nb::none();
    objects.resize(arrays.size() + results_);
    CallArguments call(objects);
    const nb::tuple key = nb::make_tuple(options, signature_of(std::span(call.arguments()).first(arrays.size())));
    const nb::object found = known_.get(key, nb::none());
    if (found.is_none()) return nb::none();

    const auto& shortcut = nb::cast<const Shortcut&>(found);
    nb::list results;
    for (size_t index = 0; index < results_; ++index) {
      const nb::object result = Torch::get().allocate(shortcut.results[index], call.arguments().front().device);
      call.supply(arrays.size() + index, result);
      results.append(result);
    }
    call.view_as(shortcut.arguments, results_);
    {
      const nb::gil_scoped_release without_gil;
      shortcut.kernel->run(call.arguments(), call.stream(), call.allocator());
    }
    return results_ == 1 ? nb::object(results[0]) : nb::object(results);
  }

 private:
  nb::dict known_;
  size_t results_ = 0;
};

}  // namespace

void bind_shortcuts(nb::module_& module) {
  const nb::class_<Executable> executable(module, "Executable");
  const nb::class_<Shortcut> shortcut(module, "Shortcut");
  nb::class_<Shortcuts>(module, "Shortcuts").def(nb::init<>()).def("add", &Shortcuts::add).def("run", &Shortcuts::run);
  module.def("watcher_of", [](const nb::tuple& arrays) { return static_cast<int>(Torch::get().watcher_of(arrays)); });
}

}  // namespace tegula
