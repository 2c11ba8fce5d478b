// Keeps each accumulator of an opaque unit in an array of the unit's own matrices. Inference has given it a layout like
// any fragment's, which is right about the tiles that each warp holds but not about the lanes within a tile. So:
//
//   - A loop that updates accumulators element by element runs on the matrices. Where it needs an element's coordinates
//     it reads them from a matrix of positions, and the vectors that it reads wait in shared memory.
//   - Anything else works on a plain twin in that layout. A tile at a time passes through the warp's own shared memory,
//     once for a whole run of such statements.
//
// The layout of a probed unit is right about the lanes too. All work is then done on the twin, which costs nothing.
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "analysis/ownership.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "passes/overlap/overlap.h"
#include "passes/shared/opaque_tiles.h"

namespace tegula {
namespace {

/// Which of the two holds an accumulator's current value.
enum class Current : uint8_t { Matrices, Both, Twin };

std::tuple<DType, int, int> matrix_type(const Buffer& array) {
  return {array->type, array->tiles.value().m, array->tiles.value().n};
}

class Holder {
 public:
  Holder(const Launch& launch, Report& report) : launch_(launch), liveness_(launch.body), report_(report) {
    walk(launch.body, [&](const Stmt& stmt) {
      const auto* gemm = stmt.as<Gemm>();
      if (!is_opaque(gemm) || matrices_.contains(gemm->c.buffer)) return;
      const MatrixUnit& unit = *gemm->unit;
      matrices_[gemm->c.buffer] = changed(gemm->c.buffer, [&](BufferNode& node) {
        node.tiles = MatrixTiles{.m = unit.m, .n = unit.n, .k = unit.k, .unit = &unit};
      });
    });
  }

  /// On entry and on leaving, every accumulator that still matters is in its matrices.
  Stmt sequence(const Stmt& body, const Threads& team) {
    std::map<Buffer, Current, BufferOrder> state;
    Stmts result;
    const auto pack = [&](const Buffer& sums, const Stmt& cause) {
      if (state[sums] == Current::Twin) result.push_back(convert(sums, true, cause, team));
      state[sums] = Current::Matrices;
    };
    const Stmts statements = statements_of(body);
    for (const Stmt& stmt : statements) {
      const BufferSet used = accumulators_in(stmt);
      const auto is_needed = [&](const Buffer& sums) {
        return reads_old_contents(stmt, sums) || overwritten_by(stmt) != sums;
      };
      const auto is_packed = [&](const Buffer& sums) { return state[sums] != Current::Twin || !is_needed(sums); };
      if (contains<Gemm>(stmt) || jumps_out(stmt) || stmt.is<Team>()) {
        for (const Buffer& sums : used) pack(sums, stmt);
        if (jumps_out(stmt)) {
          for (const auto& entry : state) pack(entry.first, stmt);
        }
        const Threads inner = stmt.is<Team>() ? Threads{stmt.as<Team>()->first, stmt.as<Team>()->count} : team;
        result.push_back(stmt.is<Gemm>()
                             ? replace_buffers(stmt, matrices_)
                             : map_fields(stmt, {.stmt = [&](const Stmt& part) { return sequence(part, inner); }}));
      } else if (!used.empty() && std::ranges::all_of(used, is_packed) && is_elementwise(stmt, used)) {
        for (const Buffer& sums : used) state[sums] = Current::Matrices;
        result.push_back(on_matrices(stmt, matrices_.at(*used.begin()), team));
      } else {
        const Effects effects = effects_of(stmt);
        for (const Buffer& sums : used) {
          if (state[sums] == Current::Matrices && is_needed(sums)) result.push_back(convert(sums, false, stmt, team));
          state[sums] = effects.writes.contains(sums) ? Current::Twin : std::max(state[sums], Current::Both);
        }
        result.push_back(stmt);
      }
    }
    for (const auto& entry : state) {
      if (entry.second == Current::Twin && liveness_.is_live_after(statements.back(), entry.first)) {
        pack(entry.first, statements.back());
      }
    }
    return block(result);
  }

 private:
  BufferSet accumulators_in(const Stmt& stmt) const {
    BufferSet used = buffers_in(stmt);
    std::erase_if(used, [&](const Buffer& buffer) { return !matrices_.contains(buffer); });
    return used;
  }

  /// Whether it does not matter to a loop which lane of a warp runs which iteration of a tile.
  bool is_elementwise(const Stmt& stmt, const BufferSet& used) const {
    const auto* loop = stmt.as<Parallel>();
    const auto minds_lanes = [](const Stmt& inner) {
      return inner.is<Update>() || is_observable(inner) || traits_of(inner).names_threads;
    };
    if (!loop || loop->annotated || uses(stmt, launch_.thread) || any_of(stmt, minds_lanes)) return false;
    const auto is_alike = [&](const Buffer& sums) {
      return !matrices_.at(sums)->tiles.value().unit->probed && sums->layout == loop->layout &&
             matrix_type(matrices_.at(sums)) == matrix_type(matrices_.at(*used.begin()));
    };
    const auto is_in_the_way = [&](const Access& access) {
      const Buffer& buffer = access.buffer;
      if (used.contains(root(buffer)))
        return buffer->base || !same(access.starts, Exprs(loop->axes.begin(), loop->axes.end()));
      if (access.kind != Access::Kind::Read) return buffer->scope != Scope::Local;
      return buffer->scope == Scope::Fragment &&
             volume(constant_shape(root(buffer))) >= volume(loop->layout.value().shape());
    };
    return std::ranges::all_of(used, is_alike) &&
           !any_of(stmt, [&](const Stmt& inner) { return std::ranges::any_of(own_accesses(inner), is_in_the_way); });
  }

  Stmt on_matrices(const Stmt& stmt, const Buffer& first, const Threads& team) {
    const Parallel& loop = *stmt.as<Parallel>();
    const SourceLocation& where = stmt.where();
    const Exprs axes(loop.axes.begin(), loop.axes.end());
    if (const auto* store = loop.body.as<Store>();
        store && store->value->operands.empty() && !uses(store->value, axes[0]) && !uses(store->value, axes[1])) {
      return by_holders(first, team, fill_tiles(first, store->value, where));
    }

    Stmts before;
    BufferMap replacements = matrices_;
    for (const Buffer& vector : buffers_in(stmt)) {
      if (vector->scope != Scope::Fragment || matrices_.contains(vector)) continue;
      const Shape shape = constant_shape(vector);
      const Buffer copy = replacements[vector] =
          make_buffer(vector->name + "_spread", vector->type, Scope::Shared, shape, where);
      const auto publish = [&](const Exprs& at) { return assign({copy, at}, load({vector, at}), where); };
      before.push_back(parallel(shape, publish, where).with(&Parallel::layout, vector->layout));
    }

    // The accumulators keep the loop's own indices, which stand for "this element"; everything else needs true ones.
    const Var row("row"), column("column");
    const Stmt body =
        rewrite_elements(substitute(replace_buffers(loop.body, replacements), {{axes[0], row}, {axes[1], column}}),
                         [&](const Element& element) {
                           return element.buffer->tiles ? Element{element.buffer, axes} : element;
                         });
    Stmts inside;
    if (uses(body, row) || uses(body, column)) {
      const MatrixTiles& tile = first->tiles.value();
      const Buffer positions = make_positions(first);
      before.push_back(by_holders(first, team, fill_positions(positions, where)));
      const Expr position = cast(DType::Int32, load({positions, {axes[0] % tile.m, axes[1] % tile.n}}));
      const Var place("position");
      inside = {{Let{place, position}, where},
                {Let{row, axes[0] / tile.m * tile.m + place / tile.n % tile.m}, where},
                {Let{column, axes[1] / tile.n * tile.n + place % tile.n}, where}};
    }
    return block({block(before), stmt.with(&Parallel::body, block({block(inside), body}))});
  }

  /// One matrix of the accumulator's type for each of its warps.
  static Buffer make_positions(const Buffer& sums) {
    const MatrixUnit& unit = *sums->tiles.value().unit;
    const Layout& whole = sums->layout.value();
    Digits thread = unit.c.thread;
    thread.push_back({whole.threads() / unit.threads});
    return changed(sums, [&](BufferNode& node) {
      node.name = "positions";
      node.shape = {unit.m, unit.n};
      node.layout = Layout({unit.m, unit.n}, thread, unit.c.slot, whole.first_thread());
    });
  }

  Stmt fill_positions(const Buffer& positions, const SourceLocation& where) {
    const MatrixUnit& unit = *positions->tiles.value().unit;
    const Buffer staging = staging_for(positions);
    const Stmt numbers = over_lane(unit, [&](const Expr&, const Expr& position) {
      return assign({staging, {launch_.warp, position}}, position, where);
    });
    const Stmt meet(Barrier{Barrier::Span::Warp}, where);
    return block(
        {meet, numbers, meet, {MatrixLoad{{positions, {0}, true}, {staging, {launch_.warp, 0}}, unit.n}, where}});
  }

  /// `body(slot, position)` for each element of a tile that the twin's layout gives this lane.
  Stmt over_lane(const MatrixUnit& unit, const std::function<Stmt(const Expr&, const Expr&)>& body) const {
    const Stmt loop = repeat("slot", unit.m * unit.n / unit.threads, [&](const Expr& slot) {
      const auto along = [&](int axis) {
        return digit_sum(unit.c.thread, axis, launch_.lane) + digit_sum(unit.c.slot, axis, slot);
      };
      return body(slot, along(0) * unit.n + along(1));
    });
    return loop.is<For>() ? loop.with(&For::kind, For::Kind::Vectorized) : loop;
  }

  Buffer staging_for(const Buffer& array) {
    Buffer& staging = staging_[matrix_type(array)];
    if (!staging) staging = make_warp_tiles(array, launch_);
    return staging;
  }

  static Stmt by_holders(const Buffer& sums, const Threads& team, const Stmt& body) {
    const Threads holders = threads_of(sums->layout.value());
    return holders == team ? body : Stmt(Team{holders.first, holders.count, body}, body.where());
  }

  Stmt convert(const Buffer& twin, bool packs, const Stmt& cause, const Threads& team) {
    const SourceLocation& where = cause.where();
    const Buffer& matrices = matrices_.at(twin);
    const MatrixUnit& unit = *matrices->tiles.value().unit;
    const int64_t own = unit.m * unit.n / unit.threads;
    const auto on_each_tile = [&](const std::function<Stmt(const Expr&)>& body) {
      return by_holders(twin, team, repeat("tile", twin->layout.value().slots() / own, body, For::kUnrollFully));
    };
    if (unit.probed) {
      return on_each_tile([&](const Expr& tile) {
        return copy_own_elements({packs ? matrices : twin, {tile}}, {packs ? twin : matrices, {tile}}, own, where);
      });
    }
    const Buffer staging = staging_for(matrices);
    const Stmt meet(Barrier{Barrier::Span::Warp}, where);
    const auto one_tile = [&](const Expr& tile) {
      const Stmt lanes = over_lane(unit, [&](const Expr& slot, const Expr& position) {
        const Element held{twin, {tile * own + slot}, true};
        const Element staged{staging, {launch_.warp, position}};
        return packs ? assign(staged, load(held), where) : assign(held, load(staged), where);
      });
      const Element matrix{matrices, {tile}, true};
      const Element start{staging, {launch_.warp, 0}};
      return packs ? block({meet, lanes, meet, {MatrixLoad{matrix, start, unit.n}, where}})
                   : block({meet, {MatrixStore{matrix, start, unit.n}, where}, meet, lanes});
    };
    // On its way to memory, the trip only gathers each lane's elements into vectors.
    const auto is_fragment = [](const Buffer& buffer) { return buffer->scope == Scope::Fragment; };
    const bool leaves = !packs && std::ranges::none_of(effects_of(cause).writes, is_fragment);
    (leaves ? report_.copies : report_.conversions)
        .push_back({where, packs ? twin->name + " -> matrix unit" : "matrix unit -> " + twin->name,
                    "through shared memory", "only the device knows which lane holds which element",
                    storage_bytes(twin)});
    return on_each_tile(one_tile);
  }

  const Launch& launch_;
  Liveness liveness_;
  Report& report_;
  BufferMap matrices_;  ///< For each accumulator, which goes on as the twin.
  std::map<std::tuple<DType, int, int>, Buffer> staging_;
};

}  // namespace

Launch hold_in_matrices(Launch launch, const Context& context) {
  if (!any_of(launch.body, [](const Stmt& stmt) { return is_opaque(stmt.as<Gemm>()); })) return launch;
  launch.body = Holder(launch, context.report).sequence(launch.body, {0, launch.threads});
  return launch;
}

}  // namespace tegula
