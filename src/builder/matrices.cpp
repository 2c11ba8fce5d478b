#include "builder/matrices.h"

#include <algorithm>
#include <array>

#include "builder/scalars.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

using Role = MatrixTiles::Role;
using Claim = TileClaims::Claim;

constexpr int kLongestSide = 64;

/// For each role, which of m, n and k are its rows, its columns and the one that it lacks.
constexpr std::array<std::array<int, 3>, 3> kAxes{{{0, 2, 1}, {2, 1, 0}, {0, 1, 2}}};
constexpr std::array kRoleNames{"a left operand", "a right operand", "an accumulator"};

/// Records what a use says, or refuses it if an earlier one said otherwise.
void agree(std::optional<Claim>& known, const Claim& claim, const Buffer& array, std::string_view fact,
           const std::function<std::string(int)>& show) {
  if (!known) known = claim;
  if (known->value == claim.value) return;
  throw Error(claim.where, "the uses of `{}` disagree on its {}: {} here, but {} at {}", array->name, fact,
              show(claim.value), show(known->value), known->where.brief())
      .hint("give each kind of tile an allocation of its own");
}

void agree_on_extent(std::optional<Claim>& known, int extent, const Buffer& array, std::string_view what,
                     const SourceLocation& where) {
  if (extent < 0 || extent > kLongestSide) {
    throw Error(where, "a side of a matrix tile is from 1 to {}, not {}", kLongestSide, extent);
  }
  if (extent == 0) return;
  agree(known, {extent, where}, array, "shape", [&](int value) { return text("{} {}", value, what); });
}

TileClaims& claims_of(Builder& builder, const Operand& array) {
  const auto found = builder.notes.tiles.find(array.buffer);
  if (found != builder.notes.tiles.end() && array.is_whole) return found->second;
  throw Error(builder.where, "a matrix operation takes a whole array of tiles, which `{}` is not", array.name())
      .hint(R"(make it with T.alloc_local((elements,), dtype, scope="wmma.accumulator") or another matrix scope)");
}

/// Adds what `use` says to the facts of its array, and gives those.
MatrixTiles learn(Builder& builder, const TileUse& use) {
  TileClaims& claims = claims_of(builder, use.array);
  const Buffer& array = use.array.buffer;
  const SourceLocation& where = builder.where;
  if (use.role) {
    agree(claims.role, {static_cast<int>(*use.role), where}, array, "role",
          [](int role) { return kRoleNames.at(role); });
  }
  const Role role = claims.role ? static_cast<Role>(claims.role->value) : Role::Accumulator;
  const std::array<int, 3>& axes = kAxes.at(static_cast<int>(role));
  agree_on_extent(claims.extents[0], use.rows, array, "rows", where);
  agree_on_extent(claims.extents[1], use.columns, array, "columns", where);
  const std::array said{use.m, use.n, use.k};
  constexpr std::array kExtentNames{"rows", "columns", "as the other side of its products"};
  std::array<int, 3> shape{};
  for (size_t side = 0; side < axes.size(); ++side) {
    std::optional<Claim>& extent = claims.extents.at(side);
    if (claims.role) agree_on_extent(extent, said.at(axes.at(side)), array, kExtentNames.at(side), where);
    shape.at(axes.at(side)) = extent ? extent->value : 0;
  }

  // The major order matters only to an operand, and the role may come to light after the loads.
  if (use.column_major) claims.orders.push_back({*use.column_major ? 1 : 0, where});
  std::optional<Claim> order;
  for (const Claim& claim : role == Role::Accumulator ? std::vector<Claim>() : claims.orders) {
    agree(order, claim, array, "major order", [](int value) { return value != 0 ? "column-major" : "row-major"; });
  }
  const MatrixTiles facts{role, shape[0], shape[1], shape[2], order && order->value != 0};
  builder.notes.change(array).tiles = facts;
  return facts;
}

Element tile_of(Builder& builder, const TileUse& use) {
  const SourceLocation& where = builder.where;
  builder.require_team("a matrix operation");
  if (const int threads = builder.launch("a matrix operation").threads; threads % kLanes != 0) {
    throw Error(where, "matrix operations need whole warps of {} threads, but the block has {}", kLanes, threads);
  }
  const MatrixTiles facts = learn(builder, use);
  const Buffer& array = use.array.buffer;
  const int64_t size = int64_t{facts.rows()} * facts.columns();
  if (size == 0) {
    throw Error(where, "the shape of the tiles of `{}` is not known here", array->name)
        .hint(R"(load or fill it first, with rows and columns; the tvm_* operations need a "wmma.*" scope)");
  }
  const int64_t elements = volume(constant_shape(array));
  if (elements % size != 0) {
    throw Error(where, "`{}` has {} elements, which is no whole number of {}x{} tiles", array->name, elements,
                facts.rows(), facts.columns());
  }
  const Expr index = cast(DType::Int32, as_index(use.index, "a tile index", where));
  const Interval range = builder.facts().bounds(index);
  if (builder.top().reachable && (range.least < 0 || range.most >= elements / size)) {
    throw Error(where, "`{}` has {} tiles, but the tile index `{}` is not sure to be below that and not negative",
                array->name, elements / size, to_string(index));
  }
  return {array, {index}, true};
}

}  // namespace

Buffer allocate_tiles(Builder& builder, const std::string& name, DType type, const Exprs& shape,
                      std::optional<Role> role) {
  if (shape.size() != 1) {
    throw Error(builder.where, "the array of tiles `{}` has the shape (elements,), not {}", name, describe(shape));
  }
  if (bits_of(type) < 8 || type == DType::Bool) {
    throw UnsupportedError(builder.where, "matrix tiles cannot hold {}", name_of(type));
  }
  Buffer array = allocate(builder, name, type, Scope::Local, shape);
  TileClaims& claims = builder.notes.tiles[array];
  if (role) claims.role = {static_cast<int>(*role), builder.where};
  return array;
}

void fill_tile(Builder& builder, const TileUse& tile, const Expr& value) {
  const Element to = tile_of(builder, tile);
  builder.emit({MatrixFill{to, convert(value, to.buffer->type)}, builder.where});
}

void move_tile(Builder& builder, TileUse tile, const Operand& point, const Expr& stride, bool column_major,
               bool stores) {
  const SourceLocation& where = builder.where;
  if (!stores) tile.column_major = column_major;
  const Element own = tile_of(builder, tile);
  const Buffer& memory = point.buffer;
  if (memory->scope != Scope::Global && memory->scope != Scope::Shared) {
    throw Error(where, "a matrix tile moves to and from global or shared memory, and `{}` is in neither", memory->name);
  }
  if (declared_type(memory) != own.buffer->type) {
    throw Error(where, "`{}` holds {} and `{}` holds {}, and moving a matrix tile does not convert", own.buffer->name,
                name_of(own.buffer->type), memory->name, name_of(declared_type(memory)))
        .hint("go by way of a shared buffer of the tile's type, and T.copy");
  }
  const Element start{memory, resolve_starts(builder, memory, point.starts, Exprs(point.starts.size(), 1))};
  const Expr step = builder.snapshot("stride", as_index(stride, "the stride of a matrix tile", where));
  builder.emit(stores ? Stmt(MatrixStore{own, start, step, column_major}, where)
                      : Stmt(MatrixLoad{own, start, step, column_major}, where));
}

void multiply_tiles(Builder& builder, TileUse d, TileUse a, TileUse b, TileUse c) {
  a.role = Role::Left;
  b.role = Role::Right;
  c.role = d.role = Role::Accumulator;
  const MatrixTiles left = learn(builder, a);
  const MatrixTiles right = learn(builder, b);
  if (left.k != 0 && right.k != 0 && left.k != right.k) {
    throw Error(builder.where, "the {}x{} tiles of `{}` do not fit the {}x{} tiles of `{}`, whose shape is set at {}",
                left.m, left.k, a.array.name(), right.k, right.n, b.array.name(),
                claims_of(builder, b.array).extents[0].value().where.brief());
  }
  for (TileUse* use : {&a, &b, &c, &d}) {
    use->m = left.m;
    use->n = right.n;
    use->k = std::max(left.k, right.k);
  }
  MatrixMultiply product{.n = right.n,
                         .a = {tile_of(builder, a)},
                         .b = {tile_of(builder, b)},
                         .c = tile_of(builder, d),
                         .accumulate = boolean(true),
                         .addend = tile_of(builder, c)};
  const DType type = d.array.buffer->type;
  for (const Operand& other : {a.array, b.array, c.array}) {
    if (other.buffer == c.array.buffer ? other.buffer->type == type : is_float(other.buffer->type) == is_float(type))
      continue;
    throw Error(builder.where, "`{}`, which holds {}, cannot be summed into `{}`, which holds {}", other.name(),
                name_of(other.buffer->type), d.array.name(), name_of(type));
  }
  if (c.array.buffer == d.array.buffer && same(c.index, d.index)) product.addend.reset();
  builder.emit({std::move(product), builder.where});
}

}  // namespace tegula::builder
