#include "analysis/work.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "analysis/effects.h"
#include "analysis/evaluate.h"
#include "ir/visit.h"

namespace tegula {
namespace {

constexpr size_t kSamples = 4096;

/// Follows many runs of a program at once. Each takes one value of every loop, and stands for all of them.
class WorkCounter {
 public:
  WorkCounter(const Program& program, const CallValues& call) : call_(call) {
    std::vector<Var> scalars = program.symbols;
    for (const Parameter& parameter : program.parameters) {
      if (parameter.scalar) scalars.push_back(parameter.scalar);
    }
    for (const Var& scalar : scalars) {
      const auto found = call.scalars.find(scalar->name);
      if (found != call.scalars.end()) columns_.push_back({scalar, Shape(kSamples, found->second)});
    }
    for (const Launch& launch : program.launches) {
      Weights weights(kSamples, 1.0 / kSamples);
      for (size_t axis = 0; axis < launch.grid.size(); ++axis) {
        spread(launch.blocks[axis], launch.grid[axis], weights, launch.where);
      }
      // What all threads do alike is one piece of work.
      const bool by_threads = names_threads(launch) || contains<MatrixMultiply>(launch.body);
      thread_ = launch.thread;
      count_in_team(launch.body, weights, 0, by_threads ? launch.threads : 1);
    }
  }

  Work finish() {
    for (const auto* moved : {&read_, &written_}) {
      for (const auto& [tensor, bytes] : *moved) work_.bytes += std::min(bytes, size_of(tensor).value_or(bytes));
    }
    const auto most = std::ranges::max_element(products_, {}, [](const auto& entry) { return entry.second; });
    if (most != products_.end()) work_.matrix_type = most->first;
    for (const auto& [type, operations] : products_) work_.matrix_operations += operations;
    return work_;
  }

 private:
  /// How many times the statement runs, shared out among the samples.
  using Weights = std::vector<double>;
  using Bytes = std::map<Buffer, double, BufferOrder>;

  std::optional<Shape> values_of(const Expr& expr) {
    const size_t known = columns_.size();
    const Expr pure = rewrite_loads(expr, [&](const Expr& read) -> Expr {
      const auto table = call_.tables.find(read->buffer->name);
      if (table == call_.tables.end() || read->buffer->scope != Scope::Global || read->buffer->base) return read;
      Expr offset = integer(0, DType::Int64);
      for (size_t axis = 0; axis < read->operands.size(); ++axis) {
        offset = offset * cast(DType::Int64, read->buffer->shape[axis]) + cast(DType::Int64, read->operands[axis]);
      }
      std::optional<Shape> found = evaluate(offset, columns_, kSamples);
      if (!found) return read;
      for (int64_t& at : *found) at = at >= 0 && at < std::ssize(table->second) ? table->second[at] : 0;
      return columns_.emplace_back(Column{Var("element", read->type), *std::move(found)}).variable;
    });
    std::optional<Shape> values = evaluate(pure, columns_, kSamples);
    columns_.resize(known);
    return values;
  }

  std::optional<double> size_of(const Buffer& tensor) {
    double bytes = bits_of(tensor->type) / 8.0;
    for (const Expr& extent : tensor->shape) {
      const auto values = values_of(extent);
      if (!values) return std::nullopt;
      bytes *= static_cast<double>(std::ranges::max(*values));
    }
    return bytes;
  }

  void give_up_on(const SourceLocation& where) {
    if (!work_.uncounted) work_.uncounted = where;
  }

  /// Gives each sample one value of a loop's variable, so that together they cover its range evenly.
  void spread(const Var& variable, const Expr& extent, Weights& weights, const SourceLocation& where) {
    const std::optional<Shape> extents = values_of(extent);
    if (!extents) return give_up_on(where);
    Shape values(kSamples);
    std::iota(values.begin(), values.end(), 0);
    std::ranges::shuffle(values, random_);
    for (size_t sample = 0; sample < kSamples; ++sample) {
      const auto count = static_cast<double>(std::max<int64_t>((*extents)[sample], 0));
      values[sample] = static_cast<int64_t>((static_cast<double>(values[sample]) + 0.5) / kSamples * count);
      weights[sample] *= count;
    }
    columns_.push_back({variable, std::move(values)});
  }

  void count_in_team(const Stmt& body, const Weights& weights, int first, int threads) {
    if (!body) return;
    const size_t known = columns_.size();
    Weights unused = weights;
    spread(thread_, threads, unused, body.where());
    for (int64_t& thread : columns_.back().values) thread += first;
    std::rotate(columns_.begin(), columns_.end() - 1, columns_.end());  // It hides that of an outer team.
    count(body, weights, threads);
    columns_.erase(columns_.begin());
    columns_.resize(known);
  }

  void count_branch(const Stmt& stmt, const If& branch, const Weights& weights, int threads) {
    const std::optional<Shape> holds = values_of(branch.condition);
    if (!holds && contains<For, While, Jump, Parallel, Copy, BulkCopy, Gemm>(stmt)) give_up_on(stmt.where());
    for (const bool taken : {true, false}) {
      Weights own = weights;
      for (size_t sample = 0; holds && sample < kSamples; ++sample) {
        if (((*holds)[sample] != 0) != taken) own[sample] = 0;
      }
      count(taken ? branch.then : branch.otherwise, own, threads);
    }
  }

  /// What the statement does itself, apart from those inside it.
  void count_own(const Stmt& stmt, double times) {
    const auto count_arithmetic = [&](const Expr& part) {
      const bool computes = (part->op >= Op::Add && part->op <= Op::Max) || part->op == Op::Call;
      if (computes && is_float(part->type)) work_.other_operations += times;
    };
    visit_fields(stmt, {.expr = [&](const Expr& expr) { walk(expr, count_arithmetic); }});
    const auto elements = [&](const Shape& shape) { return times * static_cast<double>(volume(shape)); };
    if (const auto* gemm = stmt.as<Gemm>()) {
      products_[gemm->a.buffer->type] += 2 * elements({gemm->m(), gemm->n(), gemm->k()});
    } else if (const auto* product = stmt.as<MatrixMultiply>(); product && product->a.start.buffer->tiles) {
      const MatrixTiles& tiles = *product->a.start.buffer->tiles;
      products_[product->a.start.buffer->type] += 2 * elements({tiles.m, tiles.n, tiles.k}) / kLanes;
    } else if (const auto* reduction = stmt.as<Reduce>()) {
      work_.other_operations += elements(constant_shape(reduction->from));
    } else if (const auto* scan = stmt.as<Scan>()) {
      work_.other_operations += elements(scan->from.extents);
    } else if (stmt.is<Update>()) {
      work_.other_operations += times;
    }
    for (const Access& access : own_accesses(stmt)) {
      const Buffer& tensor = root(access.buffer);
      if (tensor->scope != Scope::Global) continue;
      const double bytes = access.extents.empty() ? size_of(tensor).value_or(0)
                                                  : elements(access.extents) * bits_of(access.buffer->type) / 8;
      if (access.kind != Access::Kind::Write) read_[tensor] += bytes;
      if (access.kind != Access::Kind::Read) written_[tensor] += bytes;
      if (stmt.is<Copy, BulkCopy>()) work_.copied_bytes += bytes;
    }
  }

  /// `threads` is how many run a statement that is no tile operation.
  void count(const Stmt& stmt, Weights weights, int threads) {
    const double times = std::reduce(weights.begin(), weights.end());
    if (!stmt || times == 0) return;
    count_own(stmt, stmt.is<Copy, BulkCopy, Fill, Gemm, Reduce, Scan>() ? times : times * threads);
    if (const auto* binding = stmt.as<Let>()) {
      if (auto values = values_of(binding->value)) columns_.push_back({binding->variable, *std::move(values)});
      return;
    }
    const size_t known = columns_.size();
    if (const auto* branch = stmt.as<If>()) {
      count_branch(stmt, *branch, weights, threads);
    } else if (const auto* team = stmt.as<Team>()) {
      count_in_team(team->body, weights, team->first, team->count);
    } else {
      if (const auto* serial = stmt.as<For>()) {
        spread(serial->variable, serial->extent, weights, stmt.where());
      } else if (const auto* loop = stmt.as<Parallel>()) {
        for (size_t axis = 0; axis < loop->axes.size(); ++axis) {
          spread(loop->axes[axis], loop->extents[axis], weights, stmt.where());
        }
        threads = 1;
      } else if (stmt.is<While, Jump>()) {
        give_up_on(stmt.where());
      }
      visit_fields(stmt, {.stmt = [&](const Stmt& inner) { count(inner, weights, threads); }});
    }
    columns_.resize(known);
  }

  const CallValues& call_;
  std::vector<Column> columns_;
  Var thread_;
  std::mt19937 random_{0};  ///< With a fixed seed, so that a count repeats.
  Bytes read_, written_;
  std::map<DType, double> products_;
  Work work_;
};

}  // namespace

Work count_work(const Program& program, const CallValues& call) { return WorkCounter(program, call).finish(); }

}  // namespace tegula
