#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "analysis/address.h"
#include "analysis/evaluate.h"
#include "bindings/parts.h"
#include "builder/layouts.h"
#include "driver/destination.h"
#include "driver/lower.h"
#include "ir/visit.h"

namespace tegula {
namespace {

/// A layout, enumerated. Elements are numbered in row-major order.
struct LayoutTable {
  std::string name;
  int line = 0;
  Shape shape;

  // In registers: one entry for each place that holds an element.
  Shape elements;
  Shape threads;
  Shape slots;
  int opaque_group = 0;  ///< If set, only the group of that many threads that holds an element is known.

  // In memory.
  Shape offsets;         ///< Of each element, in elements.
  int element_bits = 0;  ///< 0 if the layout has no buffer.
  int64_t first_byte = 0;
};

Shape offsets_of(const Expr& offset, const Exprs& axes, const Shape& shape) {
  auto offsets = evaluate(offset, all_points(axes, shape), volume(shape));
  if (!offsets) internal_error("an offset depends on more than its index");
  return *std::move(offsets);
}

LayoutTable table_of(const builder::ThreadLayout& layout) {
  LayoutTable table{.shape = layout.shape,
                    .threads = {layout.thread.begin(), layout.thread.end()},
                    .slots = {layout.slot.begin(), layout.slot.end()}};
  for (int64_t place = 0; place < std::ssize(layout.thread); ++place) table.elements.push_back(place / layout.replicas);
  return table;
}

LayoutTable table_of(const builder::MemoryLayout& layout) {
  const Exprs axes(layout.axes.begin(), layout.axes.end());
  return {.shape = layout.shape, .offsets = offsets_of(layout.flattened().offset, axes, layout.shape)};
}

/// Of a fragment that has its layout, or a shared buffer. The first slot stands for a ring.
LayoutTable table_of(const Buffer& buffer) {
  LayoutTable table{.name = buffer->name, .line = buffer->where.line, .shape = constant_shape(buffer)};
  if (const std::optional<Layout>& layout = buffer->layout) {
    for (int64_t place = 0; place < std::ssize(layout->table()); ++place) {
      if (layout->table()[place] == kHole) continue;
      table.elements.push_back(layout->table()[place]);
      table.threads.push_back(layout->first_thread() + place / layout->slots());
      table.slots.push_back(place % layout->slots());
    }
    if (buffer->tiles) table.opaque_group = buffer->tiles->unit->threads;
    return table;
  }
  Exprs axes;
  for (size_t axis = 0; axis < table.shape.size(); ++axis) axes.push_back(Var("axis"));
  if (buffer->in_ring) table.shape.front() = 1;
  table.offsets = offsets_of(offset_of({buffer, axes}), axes, table.shape);
  if (buffer->in_ring) table.shape.erase(table.shape.begin());
  table.element_bits = bits_of(buffer->type);
  table.first_byte = buffer->offset;
  return table;
}

/// The fragments and shared buffers that the user allocated, by line, as the passes left them.
std::vector<LayoutTable> inferred_layouts(Program program, const Options& options, const Lowered& lowered) {
  program.options = options;
  using Origin = std::tuple<int, int, std::string>;  // The launch's line, and the buffer's line and name.
  std::set<Origin> written;
  std::map<std::pair<Origin, Scope>, Buffer> latest;
  lower(program, lowered.target, {}, [&](std::string_view pass, const Program& after) {
    for (const Launch& launch : after.launches) {
      for (const Buffer& buffer : buffers_in(launch.body)) {
        const Origin origin{launch.where.line, buffer->where.line, buffer->name};
        if (pass == "build") written.insert(origin);
        const bool is_placed = buffer->scope == Scope::Shared ? buffer->offset >= 0 && buffer->arrivals.empty()
                                                              : buffer->scope == Scope::Fragment && buffer->layout;
        if (!is_placed || !written.contains(origin)) continue;
        Buffer& known = latest[{origin, buffer->scope}];
        // An opaque accumulator has a plain twin of the same name.
        if (!known || !known->tiles || buffer->tiles) known = buffer;
      }
    }
  });
  std::vector<LayoutTable> tables;
  tables.reserve(latest.size());
  for (const auto& [origin, buffer] : latest) tables.push_back(table_of(buffer));
  return tables;
}

}  // namespace

void bind_inspection(nb::module_& module) {
  nb::class_<LayoutTable>(module, "LayoutTable")
      .def_ro("name", &LayoutTable::name)
      .def_ro("line", &LayoutTable::line)
      .def_ro("shape", &LayoutTable::shape)
      .def_ro("elements", &LayoutTable::elements)
      .def_ro("threads", &LayoutTable::threads)
      .def_ro("slots", &LayoutTable::slots)
      .def_ro("opaque_group", &LayoutTable::opaque_group)
      .def_ro("offsets", &LayoutTable::offsets)
      .def_ro("element_bits", &LayoutTable::element_bits)
      .def_ro("first_byte", &LayoutTable::first_byte);
  module.def("layout_table", [](const builder::ThreadLayout& layout) { return table_of(layout); });
  module.def("layout_table", [](const builder::MemoryLayout& layout) { return table_of(layout); });
  module.def("inferred_layouts", &inferred_layouts, WithoutGil());
}

}  // namespace tegula
