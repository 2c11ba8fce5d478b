#include "analysis/in_place.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <utility>

#include "analysis/effects.h"
#include "analysis/facts.h"
#include "analysis/samples.h"

namespace tegula {
namespace {

/// A longer value stays a name.
constexpr int64_t kLongestValue = 256;
/// Two parameters with more pairs of accesses than this clash unseen.
constexpr size_t kMostPairs = 20'000;

/// A loop, or one side of a branch.
struct Enclosure {
  Stmt stmt;
  bool is_otherwise = false;
  std::vector<Runner> runners;
  Expr test;  ///< What holds in that side.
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
      loads_.emplace_back();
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
  using Held = std::map<Buffer, Expr, BufferOrder>;

  void follow(const Stmt& stmt, const Facts& facts) {
    for (const Access& access : own_accesses(stmt)) note(stmt, access, facts);
    if (const auto* let = stmt.as<Let>()) {
      if (const Expr value = spelled(let->value); value->size <= kLongestValue) values_[let->variable.get()] = value;
    }
    if (!stmt.is<Block, If>()) note_variables(stmt);
    Enclosure here{stmt};
    if (const auto* loop = stmt.as<For>()) here.runners.push_back({loop->variable, spelled(loop->extent)});
    if (stmt.is<While>()) here.runners.emplace_back();
    if (const auto* loop = stmt.as<Parallel>()) {
      for (size_t axis = 0; axis < loop->axes.size(); ++axis) {
        here.runners.push_back({loop->axes[axis], spelled(loop->extents[axis])});
      }
    }
    const auto* branch = stmt.as<If>();
    const Expr condition = branch ? spelled(branch->condition) : Expr();
    const Held before = branch ? held_ : Held();
    std::array<Held, 2> sides{before, before};
    map_children(stmt, facts, [&](const Stmt& child, const Facts& inside) {
      here.is_otherwise = branch && child.id() == branch->otherwise.id();
      if (branch) here.test = here.is_otherwise ? negation(condition) : condition;
      path_.push_back(here);
      follow(child, inside);
      path_.pop_back();
      if (branch) sides.at(here.is_otherwise ? 1 : 0) = std::exchange(held_, before);
      return child;
    });
    if (branch) {
      join_sides(condition, sides[0], sides[1]);
    } else if (!stmt.is<Block, Store>()) {
      note_variables(stmt);
    }
  }

  /// Follows a store to an integer variable, and forgets those that another statement changes.
  void note_variables(const Stmt& stmt) {
    const auto* store = stmt.as<Store>();
    const bool is_followed = store && store->to.buffer->scope == Scope::Local && !store->to.buffer->base &&
                             is_integer(store->value->type) && element_count(store->to.buffer).is(1);
    const Expr value = is_followed ? spelled(store->value) : Expr();
    if (!held_.empty()) {
      for (const Buffer& written : effects_of(stmt).writes) held_.erase(written);
    }
    if (value && value->size <= kLongestValue) held_[store->to.buffer] = value;
  }

  void join_sides(const Expr& condition, const Held& then, const Held& otherwise) {
    held_.clear();
    for (const auto& [variable, value] : then) {
      const auto other = otherwise.find(variable);
      if (other == otherwise.end()) continue;
      const Expr joined = same(value, other->second) ? value : select(condition, value, other->second);
      if (joined->size <= kLongestValue) held_[variable] = joined;
    }
  }

  Expr spelled(const Expr& expr) const {
    return rewrite(expr, [&](const Expr& part) {
      if (part->op == Op::Load && held_.contains(part->buffer)) return held_.at(part->buffer);
      return values_.contains(part.get()) ? values_.at(part.get()) : part;
    });
  }

  void note(const Stmt& stmt, const Access& access, const Facts& facts) {
    const Scope scope = access.buffer->scope;
    if (access.kind == Access::Kind::Read && !access.starts.empty())
      loads_.back().push_back(spelled(load({access.buffer, access.starts})));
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

  /// Whether the launch reads data by `variable`, besides that which places `write`. Two blocks that were given one
  /// place would then race for it even with separate tensors.
  bool has_own_data(const Touch& write, const Expr& variable) const {
    std::set<Expr, ExprOrder> placing;
    for (const Expr& index : write.indices) walk_loads(index, [&](const Expr& node) { placing.insert(node); });
    const std::function<bool(const Expr&)> names_it = [&](const Expr& expr) {
      return !placing.contains(expr) && (expr.get() == variable.get() || std::ranges::any_of(expr->operands, names_it));
    };
    return std::ranges::any_of(loads_[write.launch], names_it);
  }

  /// The runners of `outer` whose rounds get different places from data, since the program would otherwise race.
  Exprs scattered_apart(const Touch& write, const std::vector<Runner>& outer) const {
    const auto is_serial = [&](const Expr& variable) {
      return std::ranges::any_of(write.path, [&](const Enclosure& one) {
        return one.stmt.is<For>() && one.stmt.as<For>()->variable.get() == variable.get();
      });
    };
    const auto has_own_axis = [&](const Expr& variable) {
      return std::ranges::any_of(
          write.indices, [&](const Expr& index) { return uses(index, variable) && !is_gathered_by(index, variable); });
    };
    Exprs apart;
    for (const Expr& index : write.indices) {
      walk_loads(index, [&](const Expr& node) {
        Exprs named;
        for (const Runner& runner : outer) {
          if (uses(node, runner.variable) && !has_own_axis(runner.variable)) named.push_back(runner.variable);
        }
        const auto races = [&](const Expr& variable) { return !is_serial(variable) && has_own_data(write, variable); };
        if (std::ranges::any_of(named, races)) apart.insert(apart.end(), named.begin(), named.end());
      });
    }
    return apart;
  }

  /// Whether another round of `outer`, the runners above `depth`, may store where `write` does.
  bool is_repeated(const Touch& write, const std::vector<Touch>& writes, std::vector<Runner> outer,
                   size_t depth) const {
    std::erase_if(outer, [&](const Runner& runner) { return !runner.variable || !write.names(runner.variable); });
    // Only in a serial loop can two statements store to one element from different rounds, and not race.
    const bool is_serial = std::any_of(write.path.begin(), write.path.begin() + static_cast<ptrdiff_t>(depth),
                                       [](const Enclosure& one) { return one.stmt.is<For>(); });
    const Exprs apart = scattered_apart(write, outer);
    const Launch& launch = program_.launches[write.launch];
    std::vector<Trail> trails;
    for (const Touch& other : writes) {
      const bool is_rival = is_serial && other.launch == write.launch && common_depth(write, other) >= depth &&
                            are_comparable(write, other) && !are_apart(write, other);
      if (other.time != write.time && !is_rival) continue;
      Trail trail{outer, other.runners_from(depth), other.indices};
      if (other.names(launch.thread)) trail.inner.push_back({launch.thread, launch.threads});
      trail.coordinates.insert(trail.coordinates.end(), apart.begin(), apart.end());
      for (const Enclosure& one : other.path) {
        if (one.test) trail.tests.push_back(one.test);
      }
      trails.push_back(std::move(trail));
    }
    if (outer.empty()) return false;
    outer.insert(outer.end(), trails[0].inner.begin(), trails[0].inner.end());
    return !(trails.size() == 1 && box_of(write, outer)) && rounds_meet(trails);
  }

  /// Whether, in each block and in each round of the loops around both, the two cover the same elements, which no
  /// other block or round does.
  bool pair_up(const Touch& read, const Touch& write, const std::vector<Touch>& writes) {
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
    if ((permutes_[read.launch] && !in_one_loop) || !cover_the_same(read, write, depth)) return false;
    const auto [known, is_new] = repeated_.try_emplace({write.time, depth});
    if (is_new) known->second = is_repeated(write, writes, outer, depth);
    return !known->second;
  }

  static bool cover_the_same(const Touch& read, const Touch& write, size_t depth) {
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

  bool sees_old_value(const Touch& read, const std::vector<Touch>& writes) {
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
    return !may_meet || std::ranges::any_of(writes, [&](const Touch& write) { return pair_up(read, write, writes); });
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
  std::vector<bool> permutes_;                          ///< For each launch so far,
  std::vector<Exprs> loads_;                            ///< as are these.
  std::map<std::pair<size_t, size_t>, bool> repeated_;  ///< By a write's time and a depth.
  std::unordered_map<const ExprNode*, Expr> values_;
  Held held_;  ///< What variables hold, where that is known.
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
