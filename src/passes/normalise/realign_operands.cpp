// Rows that start at odd addresses can only be loaded an element at a time, and never ahead of their use. A GEMM loads
// each tile of an operand for many blocks, so copying the operand once costs far less than that.
#include "passes/normalise/realign_operands.h"

#include <algorithm>
#include <bit>
#include <map>

#include "analysis/address.h"
#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/facts.h"
#include "analysis/spans.h"
#include "ir/loops.h"
#include "passes/cost/trips.h"
#include "support/artifact.h"

namespace tegula {
namespace {

/// How often the launch must load each element on average, and how many in all to be worth another launch.
constexpr double kLeastReuse = 4;
constexpr double kLeastLoaded = 1 << 21;

/// A guess at a size that may depend on dynamic sizes, or on where a block is.
double typical(const Expr& size, const Program& program) {
  constexpr int64_t kLong = 4096;
  const Expr guess = rewrite(size, [&](const Expr& node) {
    const bool is_size = std::ranges::count(program.symbols, node.get(), &Expr::get) != 0;
    return node->op == Op::Variable ? integer(is_size ? kLong : 0, node->type) : node;
  });
  return static_cast<double>(size.constant().value_or(std::max(guess.constant().value_or(0), kUnknownTrips)));
}

bool has_aligned_rows(const Buffer& tensor, const Facts& facts) {
  const Exprs strides = strides_of(tensor);
  const auto is_aligned = [&](const Expr& stride) {
    return facts.divisible(stride * bytes_of(tensor->type), kVectorBytes);
  };
  return base_alignment(tensor) >= kVectorBytes && facts.prove(equal(strides.back(), 1)) &&
         std::all_of(strides.begin(), strides.end() - 1, is_aligned);
}

/// How many elements of each tensor a block's loops could load ahead, if its rows were aligned.
class LateLoads {
 public:
  LateLoads(const Program& program, const Launch& launch)
      : program_(program), effects_(effects_of(launch.body)), on_data_(Dependence::on_data(launch.body)) {
    add(launch.body, Facts::on_entry(program, launch), 1, false);
  }

  std::map<Buffer, double, BufferOrder> elements;

 private:
  void add(const Stmt& stmt, const Facts& facts, double times, bool in_loop) {
    if (const std::optional<Copy> copy = copy_of(stmt); copy && in_loop && would_gain(*copy, facts))
      elements[copy->from.buffer] += times * static_cast<double>(volume(copy->from.extents));
    if (stmt.is<Parallel>()) return;
    const auto* loop = stmt.as<For>();
    map_children(stmt, facts, [&](const Stmt& inner, const Facts& known) {
      add(inner, known, loop ? times * typical(loop->extent, program_) : times, in_loop || loop);
      return inner;
    });
  }

  bool would_gain(const Copy& copy, const Facts& facts) const {
    const Buffer& tensor = copy.from.buffer;
    if (tensor->scope != Scope::Global || copy.to.buffer->scope != Scope::Shared ||
        tensor->type != copy.to.buffer->type || tensor->base || tensor->at_address || tensor->outside ||
        bits_of(tensor->type) < 8 || effects_.clobbers(tensor)) {
      return false;
    }
    // A tensor that data picks tiles from, such as a cache, may be far larger than what is read of it.
    if (std::ranges::any_of(copy.from.starts, [&](const Expr& start) { return on_data_.of(start); })) return false;
    const auto starts_vector = [&](const Expr& columns) {
      return facts.divisible(columns * bytes_of(tensor->type), kVectorBytes);
    };
    return copy.from.squeezed().size() > 1 && starts_vector(copy.from.starts.back()) &&
           starts_vector(copy.from.extents.back()) && !has_aligned_rows(tensor, facts);
  }

  const Program& program_;
  Effects effects_;
  Dependence on_data_;
};

Buffer aligned_twin(const Buffer& tensor, const Program& program) {
  const int64_t line = Placement::kLineBytes / bytes_of(tensor->type);
  const auto wide = [](const Expr& size) { return size.constant() ? size : cast(DType::Int64, size); };
  Exprs strides(tensor->shape.size(), integer(1, DType::Int64));
  for (size_t axis = strides.size() - 1; axis > 0; --axis) {
    const Expr extent = wide(tensor->shape[axis]);
    strides[axis - 1] = strides[axis] * (axis + 1 == strides.size() ? (extent + (line - 1)) / line * line : extent);
  }
  const Buffer twin = make_buffer({.name = tensor->name + "_aligned",
                                   .type = tensor->type,
                                   .shape = tensor->shape,
                                   .strides = strides,
                                   .where = tensor->where,
                                   .alignment = Artifact::kWorkspaceAlignment});
  return changed(twin, [&](BufferNode& node) { node.small = !may_be_huge(twin, program); });
}

Launch copying(const Buffer& tensor, const Buffer& twin, const SourceLocation& where) {
  constexpr int64_t kElements = 4096;
  constexpr int64_t kWidest = 1024;
  const Exprs& shape = tensor->shape;
  const auto columns = static_cast<int64_t>(
      std::bit_ceil(static_cast<uint64_t>(std::min(shape.back().constant().value_or(kWidest / 4), kWidest))));
  const int64_t rows = kElements / columns;
  const Var x("x"), y("y"), z("z");
  Region from{tensor, Exprs(shape.size()), Shape(shape.size(), 1)};
  Expr planes = 1;
  for (size_t axis = shape.size() - 2; axis-- > 0; planes = planes * shape[axis])
    from.starts[axis] = z / planes % shape[axis];
  std::tie(from.starts.end()[-2], from.starts.back()) = std::pair(y * rows, x * columns);
  std::tie(from.extents.end()[-2], from.extents.back()) = std::pair(rows, columns);
  const Copy copy{.from = from, .to = {twin, from.starts, from.extents}};
  return {.where = where,
          .blocks = {x, y, z},
          .grid = {(shape.back() + (columns - 1)) / columns, (shape.end()[-2] + (rows - 1)) / rows, planes},
          .threads = 256,
          .body = {copy, where},
          .name = "realign"};
}

}  // namespace

Program realign_operands(Program program, const Target& target, Report& report) {
  if (!target.has(CopyInstruction::Asynchronous)) return program;
  std::vector<Launch> launches;
  for (Launch launch : program.launches) {
    // What the user loads before waiting for the last launch must not come from that launch.
    if (contains<Gemm>(launch.body) && !contains<GridDependency, Foreign>(launch.body)) {
      double blocks = 1;
      for (const Expr& extent : launch.grid) blocks *= typical(extent, program);
      BufferMap twins;
      for (const auto& [tensor, loaded] : LateLoads(program, launch).elements) {
        double size = 1;
        for (const Expr& extent : tensor->shape) size *= typical(extent, program);
        if (blocks * loaded < std::max(kLeastReuse * size, kLeastLoaded)) continue;
        const Buffer twin = twins[tensor] = program.workspaces.emplace_back(aligned_twin(tensor, program));
        launches.push_back(copying(tensor, twin, launch.where));
        report.schedule.push_back(
            {launch.where, tensor->name, "copied first", "its rows start at no multiple of 16 bytes"});
      }
      const auto from_twin = [&](const Region& region) {
        return twins.contains(region.buffer) ? Region{twins.at(region.buffer), region.starts, region.extents} : region;
      };
      launch.body = rewrite(launch.body, [&](const Stmt& stmt) {
        return stmt.is<Copy, BulkCopy>() ? map_fields(stmt, {.region = from_twin}) : stmt;
      });
    }
    launches.push_back(std::move(launch));
  }
  program.launches = std::move(launches);
  return program;
}

}  // namespace tegula
