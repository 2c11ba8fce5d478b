#include "analysis/in_place.h"

#include <algorithm>
#include <unordered_map>

#include "analysis/effects.h"
#include "analysis/facts.h"

namespace tegula {
namespace {

/// A longer value stays a name.
constexpr int64_t kLongestValue = 256;
/// Two parameters with more pairs of accesses than this clash unseen.
constexpr size_t kMostPairs = 20'000;

struct Runner {
  Expr variable;  ///< Null in a While.
  Expr extent;
};

/// A loop, or one side of a branch.
struct Enclosure {
  Stmt stmt;
  bool is_otherwise = false;
  std::vector<Runner> runners;
};

/// An access to a parameter.
struct Touch {
  Access::Kind kind;
  Buffer buffer;
  size_t launch = 0;
  size_t time = 0;
  std::vector<Enclosure> path;  ///< Outermost first. The last is the statement itself, which runs over its region.
  Exprs indices;                ///< Empty if it may be anywhere.
  std::vector<Interval> bounds;

  bool names(const Expr& variable) const {
    return std::ranges::any_of(indices, [&](const Expr& index) { return uses(index, variable); });
  }

  /// Whether the indices change with `runner`. Those that come from a block's own memory are taken to.
  bool follows(const Runner& runner) const {
    bool found = runner.extent.is(1) || (runner.variable && names(runner.variable));
    for (const Expr& index : indices) {
      walk_loads(index, [&](const Expr& load) { found |= load->buffer->scope != Scope::Global; });
    }
    return found;
  }

  /// Those that move it, from `depth` of its path inwards.
  std::vector<Runner> runners_from(size_t depth) const {
    std::vector<Runner> found;
    for (; depth < path.size(); ++depth) {
      for (const Runner& runner : path[depth].runners) {
        if (runner.variable && names(runner.variable)) found.push_back(runner);
      }
    }
    return found;
  }
};

/// The elements that a touch covers as `runners` run: for each axis its start and its length, if they form a box.
std::optional<Exprs> box_of(const Touch& touch, const std::vector<Runner>& runners) {
  const Facts none;
  Substitution at_zero;
  for (const Runner& runner : runners) at_zero.emplace_back(runner.variable, integer(0, runner.variable->type));
  Exprs box;
  for (const Expr& index : touch.indices) {
    const Expr start = substitute(index, at_zero);
    Expr rest = index - start;
    std::multimap<int64_t, Expr> extents;
    for (size_t which = 0; which < runners.size(); ++which) {
      if (!uses(index, runners[which].variable)) continue;
      Substitution at_one = at_zero;
      at_one[which].second = integer(1, runners[which].variable->type);
      const int64_t step = none.simplify(substitute(index, at_one) - start).constant().value_or(0);
      rest = rest - runners[which].variable * step;
      extents.emplace(step, runners[which].extent);
    }
    Expr length = 1;
    for (const auto& [step, extent] : extents) {
      if (!length.is(step)) return std::nullopt;
      length = length * extent;
    }
    if (!none.simplify(rest).is(0)) return std::nullopt;
    const Expr& whole = touch.buffer->shape[box.size() / 2];
    box.insert(box.end(), {start, start.is(0) && none.prove(length >= whole) ? whole : length});
  }
  return box;
}

bool are_equal(const Expr& a, const Expr& b) { return same(a, b) || Facts().simplify(a - b).is(0); }

/// Whether equal indices name the same bytes in the two.
bool are_comparable(const Touch& a, const Touch& b) {
  if (a.indices.empty() || b.indices.empty()) return false;
  if (!a.buffer->base && !b.buffer->base) return true;
  return bits_of(a.buffer->type) == bits_of(b.buffer->type) && same(a.buffer->shape, b.buffer->shape);
}

size_t common_depth(const Touch& a, const Touch& b) {
  size_t depth = 0;
  while (depth + 1 < std::min(a.path.size(), b.path.size()) && a.path[depth].stmt.id() == b.path[depth].stmt.id() &&
         a.path[depth].is_otherwise == b.path[depth].is_otherwise) {
    ++depth;
  }
  return depth;
}

bool are_apart(const Touch& a, const Touch& b) {
  if (!are_comparable(a, b)) return false;
  for (size_t axis = 0; axis < a.bounds.size(); ++axis) {
    if (a.bounds[axis].most < b.bounds[axis].least || b.bounds[axis].most < a.bounds[axis].least) return true;
  }
  return false;
}

class Touches {
 public:
  explicit Touches(const Program& program) : program_(program) {
    for (const Launch& launch : program.launches) {
      permutes_.push_back(false);
      follow(launch.body, Facts::on_entry(program, launch));
    }
  }

  bool clash(const Buffer& output, const Buffer& other) {
    std::vector<Touch> writes = touches_[output];
    std::erase_if(writes, [](const Touch& touch) { return touch.kind == Access::Kind::Read; });
    if (writes.size() * touches_[other].size() > kMostPairs) return true;
    return std::ranges::any_of(touches_[other], [&](const Touch& touch) {
      return touch.kind == Access::Kind::Read ? !sees_old_value(touch, writes) : is_overwritten(touch, writes);
    });
  }

 private:
  void follow(const Stmt& stmt, const Facts& facts) {
    for (const Access& access : own_accesses(stmt)) note(stmt, access, facts);
    if (const auto* let = stmt.as<Let>()) {
      if (const Expr value = spelled(let->value); value->size <= kLongestValue) values_[let->variable.get()] = value;
    }
    Enclosure here{stmt};
    if (const auto* loop = stmt.as<For>()) here.runners.push_back({loop->variable, spelled(loop->extent)});
    if (stmt.is<While>()) here.runners.emplace_back();
    if (const auto* loop = stmt.as<Parallel>()) {
      for (size_t axis = 0; axis < loop->axes.size(); ++axis) {
        here.runners.push_back({loop->axes[axis], spelled(loop->extents[axis])});
      }
    }
    map_children(stmt, facts, [&](const Stmt& child, const Facts& inside) {
      here.is_otherwise = stmt.is<If>() && child.id() == stmt.as<If>()->otherwise.id();
      path_.push_back(here);
      follow(child, inside);
      path_.pop_back();
      return child;
    });
  }

  Expr spelled(const Expr& expr) const {
    return rewrite(expr,
                   [&](const Expr& part) { return values_.contains(part.get()) ? values_.at(part.get()) : part; });
  }

  void note(const Stmt& stmt, const Access& access, const Facts& facts) {
    const Scope scope = access.buffer->scope;
    // Foreign code cannot be judged, and is trusted.
    if ((scope != Scope::Global && scope != Scope::Fragment) || stmt.is<Foreign>()) return;
    Touch touch{access.kind, access.buffer, permutes_.size() - 1, ++time_, path_};
    touch.path.push_back({stmt});
    for (size_t axis = 0; axis < access.starts.size(); ++axis) {
      const Interval start = facts.bounds(access.starts[axis]);
      touch.bounds.push_back({start.least, std::min(start.most, INT64_MAX / 2) + access.extents[axis] - 1});
      touch.indices.push_back(spelled(access.starts[axis]));
      if (access.extents[axis] == 1) continue;
      touch.path.back().runners.push_back({offset_variable(axis), access.extents[axis]});
      touch.indices.back() = touch.indices.back() + offset_variable(axis);
    }
    if (permutes(touch)) permutes_.back() = true;
    if (scope == Scope::Global) touches_[root(access.buffer)].push_back(std::move(touch));
  }

  const Var& offset_variable(size_t axis) {
    while (offsets_.size() <= axis) offsets_.emplace_back("offset");
    return offsets_[axis];
  }

  /// Whether a parallel loop takes a tensor or a whole fragment in another order than its own. No barrier then stands
  /// between the thread that reads an element and the one that writes it.
  static bool permutes(const Touch& touch) {
    const auto loop = std::ranges::find_if(touch.path, [](const Enclosure& one) { return one.stmt.is<Parallel>(); });
    if (loop == touch.path.end() || touch.indices.empty()) return false;
    if (touch.buffer->scope == Scope::Global) {
      std::vector<ptrdiff_t> axes;
      for (const Runner& runner : loop->runners) {
        const auto found = std::ranges::find_if(touch.indices, [&](const Expr& i) { return uses(i, runner.variable); });
        if (found != touch.indices.end()) axes.push_back(found - touch.indices.begin());
      }
      return !std::ranges::is_sorted(axes);
    }
    Expr position = 0;
    Expr count = 1;
    for (const Runner& runner : loop->runners) {
      position = position * runner.extent + (runner.extent.is(1) ? Expr(0) : runner.variable);
      count = count * runner.extent;
    }
    Facts facts;
    for (const Runner& runner : loop->runners) facts = facts.within(runner.variable, runner.extent);
    const Shape shape = constant_shape(touch.buffer);
    return count.is(volume(shape)) && !facts.simplify(row_major(touch.indices, shape) - position).is(0);
  }

  /// Whether, in each block and in each round of the loops around both, the two cover the same elements, which no
  /// other block or round does.
  bool pair_up(const Touch& read, const Touch& write) const {
    if (read.launch != write.launch || !are_comparable(read, write)) return false;
    const Launch& launch = program_.launches[read.launch];
    const size_t depth = common_depth(read, write);
    std::vector<Runner> outer;
    for (size_t axis = 0; axis < launch.grid.size(); ++axis) outer.push_back({launch.blocks[axis], launch.grid[axis]});
    bool in_one_loop = false;
    for (size_t level = 0; level < depth; ++level) {
      outer.insert(outer.end(), read.path[level].runners.begin(), read.path[level].runners.end());
      in_one_loop |= read.path[level].stmt.is<Parallel>();
    }
    if (!std::ranges::all_of(outer, [&](const Runner& runner) { return write.follows(runner); })) return false;
    if (permutes_[read.launch] && !in_one_loop) return false;

    const std::vector<Runner> ours = read.runners_from(depth);
    const std::vector<Runner> theirs = write.runners_from(depth);
    if (std::ranges::equal(ours, theirs, are_equal, &Runner::extent, &Runner::extent)) {
      Substitution renaming;
      for (size_t which = 0; which < ours.size(); ++which) {
        renaming.emplace_back(ours[which].variable, cast(ours[which].variable->type, theirs[which].variable));
      }
      if (std::ranges::equal(substitute(read.indices, renaming), write.indices, are_equal)) return true;
    }
    const auto one = box_of(read, ours);
    const auto other = box_of(write, theirs);
    return one && other && std::ranges::equal(*one, *other, are_equal);
  }

  bool sees_old_value(const Touch& read, const std::vector<Touch>& writes) const {
    bool may_meet = false;
    for (const Touch& write : writes) {
      if (write.launch > read.launch || are_apart(read, write)) continue;
      const size_t depth = common_depth(read, write);
      const bool exclude_each_other = read.path[depth].stmt.is<If>() &&
                                      read.path[depth].stmt.id() == write.path[depth].stmt.id() &&
                                      read.path[depth].is_otherwise != write.path[depth].is_otherwise;
      if (write.time < read.time && !exclude_each_other) return false;
      may_meet = true;
    }
    return !may_meet || std::ranges::any_of(writes, [&](const Touch& write) { return pair_up(read, write); });
  }

  /// Whether two results would surely compete for one place. A write in a branch may be to a stand-in for an output
  /// that the call does not want.
  static bool is_overwritten(const Touch& ours, const std::vector<Touch>& writes) {
    const auto is_sure = [](const Touch& touch) {
      return touch.kind == Access::Kind::Write &&
             std::ranges::none_of(touch.path, [](const Enclosure& one) { return one.stmt.is<If>(); });
    };
    return is_sure(ours) &&
           std::ranges::any_of(writes, [&](const Touch& write) { return is_sure(write) && !are_apart(ours, write); });
  }

  const Program& program_;
  std::map<Buffer, std::vector<Touch>, BufferOrder> touches_;
  std::vector<bool> permutes_;  ///< For each launch so far.
  std::unordered_map<const ExprNode*, Expr> values_;
  std::vector<Var> offsets_;
  std::vector<Enclosure> path_;
  size_t time_ = 0;
};

bool may_be_one_tensor(const Buffer& a, const Buffer& b) {
  const auto may_equal = [](const Expr& x, const Expr& y) {
    return !x.constant() || !y.constant() || y.is(*x.constant());
  };
  return a && b && a != b && !(a->may_overlap && b->may_overlap) && bytes_of(a->type) == bytes_of(b->type) &&
         std::ranges::equal(a->shape, b->shape, may_equal);
}

}  // namespace

Clashes find_clashes(const Program& program) {
  const std::vector<Parameter>& parameters = program.parameters;
  Clashes clashes(parameters.size());
  std::optional<Touches> touches;
  for (size_t output = 0; output < parameters.size(); ++output) {
    for (int other = 0; other < std::ssize(parameters); ++other) {
      if (!may_be_one_tensor(parameters[output].tensor, parameters[other].tensor)) continue;
      if (!touches) touches.emplace(program);
      if (touches->clash(parameters[output].tensor, parameters[other].tensor)) clashes[output].push_back(other);
    }
  }
  return clashes;
}

BufferSet passed_alike(const Buffer& output, const Program& program, const Clashes& clashes) {
  const std::vector<Parameter>& parameters = program.parameters;
  const size_t position = std::ranges::find(parameters, output, &Parameter::tensor) - parameters.begin();
  BufferSet others;
  for (int other = 0; position < clashes.size() && other < std::ssize(parameters); ++other) {
    if (may_be_one_tensor(output, parameters[other].tensor) && std::ranges::count(clashes[position], other) == 0)
      others.insert(parameters[other].tensor);
  }
  return others;
}

}  // namespace tegula
