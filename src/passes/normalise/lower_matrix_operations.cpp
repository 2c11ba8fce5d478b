// Runs the matrix operations that the user wrote by hand. Arrays of tiles that meet in products share one way:
//
//   an opaque unit of their shape     they stay, and name the unit
//   a unit whose shape divides it     they become each thread's registers, in the unit's layouts
//   otherwise                         each thread keeps some sums, with the whole rows and columns that those need
//
// It runs first, so that every later pass sees plain thread-level code.
#include <algorithm>

#include "analysis/address.h"
#include "analysis/ownership.h"
#include "ir/loops.h"
#include "ir/print.h"
#include "ir/visit.h"
#include "passes/normalise/normalise.h"
#include "passes/shared/fragment_uses.h"
#include "passes/shared/gemm_layouts.h"

namespace tegula {
namespace {

using TileRole = MatrixTiles::Role;

const MatrixTiles& facts_of(const Buffer& array) { return array->tiles.value(); }

/// The threads that hold a tile. Where the device's warps are wider than the language's, each part has its own tiles.
int lanes_of(const Target& target) { return std::min(target.warp_size, kLanes); }

bool is_on_tiles(const MatrixMultiply* product) { return product != nullptr && product->c.buffer->tiles; }

bool can_run(const MatrixUnit& unit, const MatrixMultiply& product, const Target& target) {
  const MatrixTiles& shape = facts_of(product.c.buffer);
  if (unit.threads != lanes_of(target) || unit.asynchronous ||
      !accepts(unit, {product.a.start.buffer->type, product.b.start.buffer->type, product.c.buffer->type})) {
    return false;
  }
  if (unit.opaque) return shape.m == unit.m && shape.n == unit.n && shape.k == unit.k;
  return shape.m % unit.m == 0 && shape.n % unit.n == 0 && shape.k % unit.k == 0;
}

/// The best unit that can run every product of the arrays that `array` meets, directly or not; null if none can.
const MatrixUnit* unit_for(const Buffer& array, const Stmt& body, const Target& target) {
  BufferSet met{array};
  std::set<const MatrixMultiply*> products;
  for (size_t known = 0; known != met.size();) {
    known = met.size();
    walk(body, [&](const Stmt& stmt) {
      if (!is_on_tiles(stmt.as<MatrixMultiply>())) return;
      BufferSet own = buffers_in(stmt);
      if (std::ranges::none_of(own, [&](const Buffer& other) { return met.contains(other); })) return;
      met.merge(own);
      products.insert(stmt.as<MatrixMultiply>());
    });
  }
  for (const MatrixUnit* unit : products.empty() ? std::vector<const MatrixUnit*>() : target.units) {
    const auto runs = [&](const MatrixMultiply* product) { return can_run(*unit, *product, target); };
    if (std::ranges::all_of(products, runs)) return unit;
  }
  return nullptr;
}

/// A tile is laid out as the operand of a GEMM of its shape that one warp runs.
Layout layout_on(const MatrixUnit& unit, const MatrixTiles& tiles) {
  const Gemm gemm{.a = {.extents = {tiles.m, tiles.k}},
                  .b = {.extents = {tiles.k, tiles.n}},
                  .c = {.extents = {tiles.m, tiles.n}},
                  .unit = &unit};
  if (tiles.role == TileRole::Accumulator) return accumulator_layout(gemm, 0);
  return operand_layout(gemm, tiles.role == TileRole::Left ? Role::A : Role::B, tiles.k, 0);
}

/// Without a unit, the lanes form a grid over the sums, with this many in each row.
constexpr int kLanesAcross = 8;

Layout plain_layout(const MatrixTiles& tiles, int warp_size) {
  const int down = warp_size / kLanesAcross;
  const Shape shape{tiles.rows(), tiles.columns()};
  const Digit rows{ceil_divide(tiles.m, down), 0, down};
  const Digit columns{ceil_divide(tiles.n, kLanesAcross), 1, kLanesAcross};
  if (tiles.role == TileRole::Left) return {shape, {{kLanesAcross}, {down, 0, 1}}, {{tiles.k, 1, 1}, rows}};
  if (tiles.role == TileRole::Right) return {shape, {{kLanesAcross, 1, 1}, {down}}, {{tiles.k, 0, 1}, columns}};
  return {shape, {{kLanesAcross, 1, 1}, {down, 0, 1}}, {columns, rows}};
}

/// The element `line * stride + within` elements after `start`, in a tile whose lines have this `length`.
Element element_after(Element start, const Expr& stride, const Expr& line, const Expr& within, int64_t length,
                      const Facts& facts) {
  const Buffer buffer = start.buffer;
  const Exprs strides = strides_of(buffer);
  if (strides.size() > 1 && strides.back().is(1) && facts.prove(equal(strides.end()[-2], cast(DType::Int64, stride))) &&
      facts.prove(start.indices.back() + length <= buffer->shape.back())) {
    start.indices.end()[-2] = start.indices.end()[-2] + line;
    start.indices.back() = start.indices.back() + within;
    return start;
  }
  if (buffer->scope == Scope::Global) {
    return {buffer, {cast(DType::Int64, offset_of(start)) + cast(DType::Int64, stride) * line + within}, true};
  }
  const Shape shape = constant_shape(buffer);
  return {buffer, unravel(row_major(start.indices, shape) + line * stride + within, shape)};
}

Stmt unrolled(const char* name, int64_t extent, const std::function<Stmt(const Expr&)>& body) {
  return repeat(name, extent, body, For::kUnrollFully);
}

class TileLowering {
 public:
  TileLowering(const Launch& launch, const Context& context) : launch_(launch), context_(context) {
    for (const Buffer& array : buffers_in(launch.body)) {
      if (!array->tiles) continue;
      const MatrixTiles& tiles = facts_of(array);
      const MatrixUnit* unit = unit_for(array, launch.body, context.target);
      if (unit != nullptr && unit->opaque) {
        kept[array] = changed(array, [&](BufferNode& node) { node.tiles.value().unit = unit; });
        continue;
      }
      const Layout layout = unit != nullptr ? layout_on(*unit, tiles) : plain_layout(tiles, lanes_of(context.target));
      const int64_t count = volume(constant_shape(array)) / volume(layout.shape());
      const Buffer registers =
          make_buffer(array->name, array->type, Scope::Local, {count * layout.slots()}, array->where);
      arrays_.emplace(array, Array{unit, layout, registers});
    }
  }

  Stmt lower(const Stmt& stmt, const Site& site) const {
    if (const auto* allocate = stmt.as<Allocate>(); allocate && arrays_.contains(allocate->buffer)) {
      return stmt.with(&Allocate::buffer, arrays_.at(allocate->buffer).registers);
    }
    if (!stmt.is<MatrixFill, MatrixLoad, MatrixStore>() && !is_on_tiles(stmt.as<MatrixMultiply>())) return stmt;
    check(stmt, site);
    if (const auto* product = stmt.as<MatrixMultiply>()) report(*product, stmt.where());
    if (std::ranges::any_of(buffers_in(stmt), [&](const Buffer& buffer) { return kept.contains(buffer); })) return stmt;
    if (const auto* fill = stmt.as<MatrixFill>())
      return set(
          fill->tile, [&](const Expr&) { return fill->value; }, stmt);
    if (const auto* in = stmt.as<MatrixLoad>()) return move(*in, site.facts, stmt.where());
    if (const auto* out = stmt.as<MatrixStore>()) return move(*out, site.facts, stmt.where());
    const MatrixMultiply& product = *stmt.as<MatrixMultiply>();
    const auto addend = [&](const Expr& slot) { return load(in_slot(product.addend.value(), slot)); };
    return block({product.addend ? set(product.c, addend, stmt) : Stmt(), multiply(product, stmt.where())});
  }

  BufferMap kept;  ///< The arrays of opaque units.

 private:
  struct Array {
    const MatrixUnit* unit;
    Layout layout;
    Buffer registers;
  };

  void check(const Stmt& stmt, const Site& site) const {
    if (!site.team.are_whole(lanes_of(context_.target))) {
      throw Error(stmt.where(), "a matrix operation needs whole warps, but threads {} to {} run this one",
                  site.team.first, site.team.first + site.team.count - 1);
    }
    Substitution unrolling;
    for (const Counter& counter : counters_of(site.loops)) {
      if (counter.extent > 0) unrolling.emplace_back(counter.variable, 0);
    }
    const auto check_index = [&](const Element& tile) {
      if (!tile.buffer->tiles || substitute(tile.indices[0], unrolling).constant()) return tile;
      throw Error(stmt.where(), "the tile index `{}` of `{}` is no constant, even with its loops unrolled",
                  to_string(tile.indices[0]), tile.buffer->name)
          .hint("compute it from the variables of loops with constant extents");
    };
    map_fields(stmt, {.element = check_index});
  }

  void report(const MatrixMultiply& product, const SourceLocation& where) const {
    const Buffer& sums = product.c.buffer;
    const MatrixUnit* unit = kept.contains(sums) ? facts_of(kept.at(sums)).unit : arrays_.at(sums).unit;
    const MatrixTiles& shape = facts_of(sums);
    context_.report.gemms.push_back(
        {where, text("{} += {} @ {}", sums->name, product.a.start.buffer->name, product.b.start.buffer->name),
         unit != nullptr ? text("{}.m{}n{}k{}", unit->name, unit->m, unit->n, unit->k) : "fma",
         text("by hand, {}x{}x{}{}", shape.m, shape.n, shape.k,
              unit != nullptr ? "" : "; no matrix unit has that shape for these types")});
  }

  Element in_slot(const Element& tile, const Expr& slot) const {
    const Array& array = arrays_.at(tile.buffer);
    return {array.registers, {tile.indices[0] * array.layout.slots() + slot}, true};
  }

  Stmt set(const Element& tile, const std::function<Expr(const Expr&)>& value, const Stmt& origin) const {
    return unrolled("slot", arrays_.at(tile.buffer).layout.slots(),
                    [&](const Expr& slot) { return assign(in_slot(tile, slot), value(slot), origin.where()); });
  }

  template <class Node>
  Stmt move(const Node& node, const Facts& facts, const SourceLocation& where) const {
    constexpr bool kStores = std::is_same_v<Node, MatrixStore>;
    const Layout& layout = arrays_.at(node.tile.buffer).layout;
    const int along = node.column_major ? 0 : 1;
    const Var slot("slot");
    const Facts known = facts.within(slot, layout.slots());
    const Held held = held_by(layout, launch_.thread % lanes_of(context_.target), slot);
    const Element own = in_slot(node.tile, slot);
    const Element memory = element_after(node.start, node.stride, held.coordinates[1 - along], held.coordinates[along],
                                         layout.shape()[along], facts);
    const Stmt body =
        kStores ? when(known.simplify(both(held.exists, held.is_first_copy)), assign(memory, load(own), where))
                : when(known.simplify(held.exists), assign(own, load(memory), where));
    if (!kStores) return {For{slot, layout.slots(), body, For::Kind::Vectorized}, where};
    // A lane overwrites what others have loaded, and they go on to load what it stored.
    const Stmt meet(Barrier{Barrier::Span::Warp}, where);
    const auto kind = memory.buffer->scope == Scope::Shared ? For::Kind::Independent : For::Kind::Vectorized;
    return block({meet, {For{slot, layout.slots(), body, kind}, where}, meet});
  }

  Stmt multiply(const MatrixMultiply& product, const SourceLocation& where) const {
    const MatrixTiles& shape = facts_of(product.c.buffer);
    const MatrixUnit* unit = arrays_.at(product.c.buffer).unit;
    const int lanes = lanes_of(context_.target);
    const int64_t rows = ceil_divide(shape.m, unit != nullptr ? unit->m : lanes / kLanesAcross);
    const int64_t columns = ceil_divide(shape.n, unit != nullptr ? unit->n : kLanesAcross);
    const int64_t steps = unit != nullptr ? shape.k / unit->k : shape.k;
    const auto part = [&](const Element& tile, const Expr& index, int64_t count) {
      return in_slot(tile, index * (arrays_.at(tile.buffer).layout.slots() / count));
    };
    return unrolled("step", steps, [&](const Expr& step) {
      return unrolled("row", rows, [&](const Expr& row) {
        return unrolled("column", columns, [&](const Expr& column) -> Stmt {
          const Element a = part(product.a.start, row * steps + step, rows * steps);
          const Element b = part(product.b.start, column * steps + step, columns * steps);
          const Element c = part(product.c, row * columns + column, rows * columns);
          if (unit != nullptr) return {MatrixMultiply{unit, unit->n, {a}, {b}, c, boolean(true)}, where};
          const DType type = c.buffer->type;
          return assign(c, load(c) + cast(type, load(a)) * cast(type, load(b)), where);
        });
      });
    });
  }

  const Launch& launch_;
  const Context& context_;
  std::map<Buffer, Array, BufferOrder> arrays_;
};

}  // namespace

Launch lower_matrix_operations(Launch launch, const Context& context) {
  if (!contains<MatrixFill, MatrixLoad, MatrixStore, MatrixMultiply>(launch.body)) return launch;
  const TileLowering lowering(launch, context);
  const Stmt body =
      context.rewrite(launch, [&](const Stmt& stmt, const Site& site) { return lowering.lower(stmt, site); });
  launch.body = replace_buffers(body, lowering.kept);
  return launch;
}

}  // namespace tegula
