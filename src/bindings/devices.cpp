#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "bindings/arguments.h"
#include "bindings/parts.h"
#include "driver/device.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/gpus.h"
#include "runtime/hip/gpu.h"
#include "runtime/hip/hiprtc.h"
#include "runtime/host_compiler.h"
#include "runtime/shared_library.h"
#include "runtime/staging.h"

namespace tegula {
namespace {

/// `host` is a dense array of bytes.
uint64_t address_of(nb::handle host) { return CallArguments({&host, 1}).arguments().front().address; }

void bind_device_memory(nb::module_& module) {
  nb::class_<DeviceBlock>(module, "DeviceBlock")
      .def_prop_ro("device", [](const DeviceBlock& block) { return to_string(block.device()); })
      .def("read", [](const DeviceBlock& block, nb::handle host) {
        void* to = host_pointer(address_of(host));
        const nb::gil_scoped_release without_gil;
        block.read(to);
      });
  module.def(
      "make_block",
      [](const std::string& target, size_t bytes, nb::handle host) -> DeviceBlock* {
        const void* source = host.is_none() ? nullptr : host_pointer(address_of(host));
        const nb::gil_scoped_release without_gil;
        const Gpu* gpu = Destination(target, /*use_device=*/true).gpu();
        return gpu != nullptr ? gpu->allocate(bytes, source).release() : nullptr;
      },
      "target"_a, "bytes"_a, "host"_a.none(), nb::rv_policy::take_ownership);
}

/// The fields of `Unit` in tegula/cli/_checks.py, for each of the target's units and types, best first.
auto list_units(const Target& target) {
  using Name = std::string;
  std::vector<std::tuple<Name, int, int, int, int, bool, std::tuple<Name, Name, Name>>> rows;
  for (const auto* units : {&target.units, &target.sparse_units}) {
    for (const MatrixUnit* unit : *units) {
      for (const auto& [a, b, c] : unit->types) {
        rows.emplace_back(unit->name, unit->m, unit->n, unit->k, unit->threads, unit->pattern.has_value(),
                          std::tuple(Name(name_of(a)), Name(name_of(b)), Name(name_of(c))));
      }
    }
  }
  return rows;
}

}  // namespace

void bind_devices(nb::module_& module) {
  bind_device_memory(module);
  module.def(
      "device_units",
      [](const std::string& target, bool simulate) {
        return list_units(describe_device({target, simulate}, std::nullopt).target);
      },
      WithoutGil());
  module.def(
      "gpu_present", [] { return cuda::gpu_count() > 0; }, WithoutGil());
  module.def("set_package_folders", [](std::vector<std::string> folders) { package_folders() = std::move(folders); });
  module.def("gpu_count", &cuda::gpu_count, WithoutGil());
  module.def("hip_count", &hip::gpu_count, WithoutGil());
  module.def("hiprtc_name", [] { return as_bytes(hip::hiprtc_name()); });
  module.def("host_compiler_name", [] { return as_bytes(host_compiler_name()); });
  module.def("nvrtc_name", [] { return as_bytes(cuda::nvrtc_name(cuda::newest_version())); });
  module.def(
      "device_name",
      [](const std::string& target, bool simulate, std::optional<int> index) {
        return describe_device({target, simulate}, index).name;
      },
      "target"_a, "simulate"_a, "index"_a.none(), WithoutGil());
  module.def(
      "device_facts",
      [](const std::string& name, bool simulate, std::optional<int> index, const std::string& dtype, bool tf32) {
        const nb::gil_scoped_release without_gil;
        const auto [target, product, processors] = describe_device({name, simulate}, index);
        const auto best = std::ranges::find_if(target.units, [&](const MatrixUnit* unit) {
          return (tf32 || !unit->cuts_float32) &&
                 std::ranges::count(unit->types, dtype_named(dtype), &MatrixUnit::Types::a) != 0;
        });
        const std::string unit = target.blocks_are_tasks      ? "vectors"
                                 : best == target.units.end() ? "fma"
                                                              : (*best)->name;
        return std::tuple(unit, processors, target.shared_bytes, target.max_threads);
      },
      "target"_a, "simulate"_a, "index"_a.none(), "dtype"_a, "tf32"_a = true);
  module.def(
      "time_on_gpu",
      [](const nb::callable& run, int count, bool is_hip, int device, uintptr_t stream) {
        return find_gpu(is_hip ? Device::Kind::Hip : Device::Kind::Cuda, device)
            .time(std::bit_cast<void*>(stream), count, [&] {
              const nb::gil_scoped_acquire with_gil;
              run();
            });
      },
      WithoutGil());
}

}  // namespace tegula
