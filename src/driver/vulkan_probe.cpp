#include "driver/vulkan_probe.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "analysis/effects.h"
#include "emit/emit.h"
#include "ir/loops.h"
#include "runtime/vulkan/gpu.h"

namespace tegula {
namespace {

using Role = MatrixTiles::Role;

/// Positions are added to the bits of a normal number of every float type, which no driver flushes.
constexpr uint32_t kNormal = 0x3c003c00;

Buffer one_tile(const MatrixUnit& unit, Role role) {
  const MatrixTiles facts{.role = role, .m = unit.m, .n = unit.n, .k = unit.k, .unit = &unit};
  const DType type = role == Role::Left ? unit.types.front().a : unit.types.front().c;
  return changed(make_buffer("tile", type, Scope::Local, {int64_t{facts.rows()} * facts.columns()}),
                 [&](BufferNode& node) { node.tiles = facts; });
}

/// Loads each tile from a tensor of its own, and then overwrites that with the elements of each lane in turn.
Program probe_of(const std::vector<Buffer>& tiles, int lanes) {
  Program program{.name = "probe", .launches = {{.blocks = {Var("block")}, .grid = {1}, .threads = lanes}}};
  Launch& launch = program.launches.front();
  Stmts steps;
  for (const Buffer& tile : tiles) {
    const Buffer tensor = make_buffer("positions", tile->type, Scope::Global, constant_shape(tile));
    const int64_t own = volume(constant_shape(tile)) / lanes;
    const auto show = [&](const Expr& slot) {
      return assign({tensor, {launch.lane * own + slot}, true}, load({tile, {slot}, true}), {});
    };
    program.parameters.push_back({.tensor = tensor});
    steps.insert(steps.end(), {{Allocate{tile}, {}},
                               {MatrixLoad{{tile, {0}, true}, {tensor, {0}, true}, tile->tiles.value().columns()}, {}},
                               {Barrier{}, {}},
                               repeat("slot", own, show, For::kUnrollFully)});
  }
  launch.body = block(steps);
  return program;
}

/// Throws unless each tile has a layout of digits that holds every element once.
std::vector<Layout> layouts_of(const std::vector<Buffer>& tiles, const Target& target) {
  std::string bytes;
  Binding binding{.device = {Device::Kind::Vulkan}};
  for (const Buffer& tile : tiles) {
    binding.words.push_back(bytes.size());
    for (uint32_t bits = kNormal; bits < kNormal + volume(constant_shape(tile)); ++bits)
      bytes.append(reinterpret_cast<const char*>(&bits), bytes_of(tile->type));
  }
  const std::unique_ptr<DeviceBlock> memory = vulkan::gpu().allocate(bytes.size(), bytes.data());
  for (uint64_t& word : binding.words) word += memory->address();
  const Artifact artifact = emit(probe_of(tiles, target.warp_size), target);
  vulkan::gpu().run(*vulkan::gpu().load(artifact, ""), artifact, binding, {}, nullptr, {});
  memory->read(bytes.data());

  std::vector<Layout> layouts;
  const char* next = bytes.data();
  for (const Buffer& tile : tiles) {
    ElementTable table(volume(constant_shape(tile)));
    for (int32_t& position : table) {
      uint32_t bits = kNormal;
      std::memcpy(&bits, next, bytes_of(tile->type));
      next += bytes_of(tile->type);
      if (bits - kNormal >= table.size()) throw Error({}, "a matrix holds what was never loaded");
      position = static_cast<int32_t>(bits - kNormal);
    }
    const MatrixTiles& facts = tile->tiles.value();
    layouts.push_back(Layout::fit({facts.rows(), facts.columns()}, std::ssize(table) / target.warp_size, table));
    if (!layouts.back().has_digits() || layouts.back().is_replicated()) throw Error({}, "a matrix has no plain layout");
  }
  return layouts;
}

/// Some devices hold each element of an operand twice. Their accumulators are probed alone.
std::map<const MatrixUnit*, MatrixUnit> probe(const Target& target, bool with_operands) {
  std::map<const MatrixUnit*, MatrixUnit> found;
  std::vector<Buffer> tiles;
  for (const MatrixUnit* unit : target.units) {
    found[unit] = *unit;
    tiles.push_back(one_tile(*unit, Role::Accumulator));
    if (with_operands && bytes_of(unit->types.front().a) > 1 && unit->m * unit->k >= unit->threads)
      tiles.push_back(one_tile(*unit, Role::Left));
  }
  std::vector<Layout> layouts;
  try {
    layouts = layouts_of(tiles, target);
  } catch (const Error&) {
    return with_operands ? probe(target, false) : found;
  }
  for (size_t index = 0; index < tiles.size(); ++index) {
    const Layout& layout = layouts[index];
    const MatrixTiles& facts = tiles[index]->tiles.value();
    MatrixUnit& unit = found.at(facts.unit);
    (facts.role == Role::Left ? unit.a.registers.emplace() : unit.c) = {layout.thread_digits(), layout.slot_digits()};
    unit.probed = true;
  }
  return found;
}

/// Whether threads hold a left operand, or do more with sums than fill them and copy them from and to memory.
bool looks_into_matrices(const Launch& launch) {
  BufferSet sums;
  walk(launch.body, [&](const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>()) sums.insert(root(gemm->c.buffer));
  });
  const auto is_fragment = [](const Region& region) { return region.buffer->scope == Scope::Fragment; };
  const auto is_sums = [&](const Access& access) {
    return access.buffer->scope == Scope::Fragment && sums.contains(root(access.buffer));
  };
  return any_of(launch.body, [&](const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>()) return is_fragment(gemm->a);
    if (const auto* copy = stmt.as<Copy>(); copy && is_fragment(copy->from) != is_fragment(copy->to)) return false;
    return !stmt.is<Fill>() && std::ranges::any_of(own_accesses(stmt), is_sums);
  });
}

}  // namespace

Target with_probed_units(Target target, const Program& program) {
  if (target.units.empty() || std::ranges::none_of(program.launches, looks_into_matrices)) return target;
  static std::mutex mutex;
  // They live for ever, since compiled programs point at them.
  static auto& known = *new std::map<const MatrixUnit*, MatrixUnit>;
  const std::scoped_lock lock(mutex);
  if (!known.contains(target.units.front())) known.merge(probe(target, true));
  for (const MatrixUnit*& unit : target.units) unit = &known.at(unit);
  return target;
}

}  // namespace tegula
