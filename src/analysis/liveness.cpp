#include "analysis/liveness.h"

#include <algorithm>

#include "analysis/definitions.h"
#include "analysis/effects.h"
#include "ir/traits.h"

namespace tegula {
namespace {

Buffer overwritten_by_loop(const Parallel& loop) {
  for (const Stmt& stmt : statements_of(loop.body)) {
    const auto* store = stmt.as<Store>();
    if (!store || store->to.buffer->base || store->to.placed) continue;
    Exprs unused(loop.axes.begin(), loop.axes.end());
    bool covers = store->to.buffer->scope != Scope::Global && store->to.buffer->scope != Scope::Local;
    for (size_t axis = 0; covers && axis < store->to.indices.size(); ++axis) {
      const Expr& extent = store->to.buffer->shape[axis];
      const auto match = std::ranges::find(unused, store->to.indices[axis].get(), &Expr::get);
      covers = match == unused.end() ? extent.is(1) : same(loop.extents[match - unused.begin()], extent);
      if (match != unused.end()) *match = Expr();
    }
    const auto runs = [](const Expr& extent) { return extent.constant() > 0; };
    if (covers && std::ranges::all_of(loop.extents, runs)) return store->to.buffer;
  }
  return nullptr;
}

/// Adds the regions that `stmt` copies to. False if it does anything else but bind names, or if any is not constant.
bool add_pieces(const Stmt& stmt, const Substitution& rounds, std::vector<Region>& pieces) {
  constexpr int64_t kMostPieces = 64;
  if (const auto* loop = stmt.as<For>()) {
    const int64_t extent = loop->extent.constant().value_or(INT64_MAX);
    for (int64_t round = 0; round < extent && extent <= kMostPieces; ++round) {
      Substitution inside = rounds;
      inside.emplace_back(loop->variable, integer(round, loop->variable->type));
      const size_t before = pieces.size();
      if (!add_pieces(loop->body, inside, pieces) || pieces.size() == before) return false;
    }
    return extent <= kMostPieces;
  }
  if (const auto* sequence = stmt.as<Block>())
    return std::ranges::all_of(sequence->body, [&](const Stmt& one) { return add_pieces(one, rounds, pieces); });
  const Region* to = stmt.is<Copy>() ? &stmt.as<Copy>()->to : stmt.is<BulkCopy>() ? &stmt.as<BulkCopy>()->to : nullptr;
  if (!to) return stmt.is<Let, Assume>();
  pieces.push_back({to->buffer, substitute(to->starts, rounds), to->extents});
  const auto is_constant = [](const Expr& start) { return start.constant().has_value(); };
  return std::ssize(pieces) <= kMostPieces && std::ranges::all_of(pieces.back().starts, is_constant);
}

/// The shared buffer of which a loop copies to each element exactly once.
Buffer overwritten_in_pieces(const Stmt& loop) {
  std::vector<Region> pieces;
  if (!add_pieces(loop, {}, pieces) || pieces.empty()) return nullptr;
  const Buffer tile = pieces.front().buffer;
  if (tile->scope != Scope::Shared || tile->base) return nullptr;
  const auto on_some_axis = [&](const std::function<bool(size_t)>& test) {
    for (size_t axis = 0; axis < tile->shape.size(); ++axis) {
      if (test(axis)) return true;
    }
    return false;
  };
  const auto end_of = [](const Region& piece, size_t axis) {
    return piece.starts[axis]->integer + piece.extents[axis];
  };
  int64_t covered = 0;
  for (auto piece = pieces.begin(); piece != pieces.end(); ++piece) {
    const auto sticks_out = [&](size_t axis) {
      return piece->starts[axis]->integer < 0 || end_of(*piece, axis) > tile->shape[axis]->integer;
    };
    const auto is_apart = [&](const Region& other) {
      return on_some_axis([&](size_t axis) {
        return end_of(other, axis) <= piece->starts[axis]->integer ||
               end_of(*piece, axis) <= other.starts[axis]->integer;
      });
    };
    if (piece->buffer != tile || on_some_axis(sticks_out) || !std::all_of(pieces.begin(), piece, is_apart))
      return nullptr;
    covered += volume(piece->extents);
  }
  return covered == volume(constant_shape(tile)) ? tile : nullptr;
}

/// What one side of a branch overwrites, if it does nothing else but bind names.
Buffer overwritten_by_side(const Stmt& side) {
  Stmts parts = statements_of(side);
  std::erase_if(parts, [](const Stmt& part) { return part.is<Let, Assume>(); });
  return parts.size() == 1 ? overwritten_by(parts.front()) : nullptr;
}

}  // namespace

Buffer overwritten_by(const Stmt& stmt) {
  if (const auto* store = stmt.as<Store>()) {
    const Buffer& to = store->to.buffer;
    return to->scope == Scope::Local && !to->base && same(to->shape, Exprs{1}) ? to : nullptr;
  }
  if (stmt.is<For>()) return overwritten_in_pieces(stmt);
  if (const auto* branch = stmt.as<If>()) {
    const Buffer buffer = overwritten_by_side(branch->otherwise);
    return buffer && buffer->scope == Scope::Shared && buffer == overwritten_by_side(branch->then) ? buffer : nullptr;
  }
  if (const auto* copy = stmt.as<TensorCopy>(); copy && !copy->stores) return copy->fragment;
  if (const auto* loop = stmt.as<Parallel>()) return overwritten_by_loop(*loop);
  const Region* to = stmt.is<Copy>() ? &stmt.as<Copy>()->to : stmt.is<Fill>() ? &stmt.as<Fill>()->to : nullptr;
  if (const auto* bulk = stmt.as<BulkCopy>()) to = &bulk->to;
  if (const auto* gemm = stmt.as<Gemm>(); gemm && gemm->clear.is(1)) to = &gemm->c;
  return to && to->is_whole() && !to->buffer->base && to->buffer->scope != Scope::Global ? to->buffer : nullptr;
}

Buffer cleared_by(const Stmt& stmt) {
  const auto* store = stmt.is<Parallel>() ? stmt.as<Parallel>()->body.as<Store>() : nullptr;
  const Expr value = store ? store->value : stmt.is<Fill>() ? stmt.as<Fill>()->value : Expr();
  const bool zero = value && (value.is(0) || (value->op == Op::Real && value->real == 0));
  return zero ? overwritten_by(stmt) : nullptr;
}

bool reads_old_contents(const Stmt& stmt, const Buffer& buffer) {
  return stmt && Liveness(stmt).reads_old_contents(stmt, buffer);
}

bool uses_definitions_of(const Expr& expr, const Stmt& stmt) { return Definitions(stmt).are_used_by(expr); }

static bool itself_reads(const Stmt& stmt, const Buffer& buffer) {
  return std::ranges::any_of(own_accesses(stmt), [&](const Access& access) {
    return access.kind != Access::Kind::Write && root(access.buffer) == buffer;
  });
}

void Liveness::add(const Stmt& stmt, size_t parent) {
  const size_t position = nodes_.size();
  nodes_.push_back({.stmt = stmt, .parent = parent, .jumps_out = stmt.is<Jump>()});
  any_signals_ = any_signals_ || traits_of(stmt).signals >= Peers::OtherTeams;
  if (const auto [first, is_new] = positions_.emplace(stmt.id(), position); !is_new)
    any_recurs_ = nodes_[first->second].recurs = true;
  if (stmt.is<Jump>()) jumps_.push_back(position);
  if (const auto* made = stmt.as<Allocate>(); made && !made->address) uses_[made->buffer].push_back(position);
  for (const Access& access : own_accesses(stmt)) uses_[root(access.buffer)].push_back(position);
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { add(inner, position); }});
  nodes_[position].end = nodes_.size();
  if (nodes_[position].jumps_out && !nodes_[parent].stmt.is<For, While>()) nodes_[parent].jumps_out = true;
}

size_t Liveness::next_use(size_t position, const Buffer& buffer) const {
  const auto uses = uses_.find(buffer);
  if (uses == uses_.end() || uses->second.back() < position) return SIZE_MAX;
  return *std::ranges::lower_bound(uses->second, position);
}

size_t Liveness::skip(const Stmts& sequence, size_t index, const Buffer& buffer) const {
  if (index == sequence.size() || !is_used_from(sequence[index], buffer)) return sequence.size();
  if (any_recurs_) return index;
  const size_t start = positions_.at(sequence[index].id());
  const auto jump = std::ranges::lower_bound(jumps_, start);
  const size_t next = std::min(next_use(start, buffer), jump == jumps_.end() ? SIZE_MAX : *jump);
  const auto ends_before = [&](const Stmt& stmt) { return nodes_[positions_.at(stmt.id())].end <= next; };
  return std::partition_point(sequence.begin() + static_cast<ptrdiff_t>(index), sequence.end(), ends_before) -
         sequence.begin();
}

Stmts Liveness::uses_in(const Stmt& stmt, const Buffer& buffer) const {
  const size_t start = positions_.at(stmt.id());
  Stmts found;
  for (size_t use = next_use(start, buffer); use < nodes_[start].end; use = next_use(use + 1, buffer)) {
    found.push_back(nodes_[use].stmt);
  }
  return found;
}

// `may_jump` says whether control may have left before a statement, which then cannot be counted on to overwrite.
Liveness::Fate Liveness::fate_in_sequence(size_t first, size_t end, const Buffer& buffer, bool& may_jump) const {
  if (first == end) return Fate::Kept;
  Gap& gap = gaps_[{nodes_[first].parent, buffer->id}];
  if (first < gap.first || first > gap.stop) gap = {first, first};
  Fate found = Fate::Kept;
  for (size_t use = next_use(gap.stop, buffer); gap.stop < end && use != SIZE_MAX; gap.stop = nodes_[gap.stop].end) {
    if (use < nodes_[gap.stop].end) {
      found = fate(gap.stop, buffer);
      if (found != Fate::Kept) break;
      use = next_use(nodes_[gap.stop].end, buffer);
    }
    if (nodes_[gap.stop].jumps_out) gap.last_jump = gap.stop;
  }
  may_jump = may_jump || gap.last_jump >= first;
  return found == Fate::Lost && may_jump ? Fate::Kept : found;
}

Liveness::Fate Liveness::fate(size_t position, const Buffer& buffer) const {
  const Node& node = nodes_[position];
  if (next_use(position, buffer) >= node.end) return Fate::Kept;
  if (node.stmt.is<Allocate>() && node.stmt.as<Allocate>()->buffer == buffer) return Fate::Lost;
  if (bool may_jump = false; node.stmt.is<Block>()) return fate_in_sequence(position + 1, node.end, buffer, may_jump);
  bool read = itself_reads(node.stmt, buffer);
  int losing = 0;
  for (size_t inner = position + 1; inner < node.end; inner = nodes_[inner].end) {
    const Fate found = fate(inner, buffer);
    read = read || found == Fate::Read;
    losing += found == Fate::Lost ? 1 : 0;
  }
  if (read) return Fate::Read;
  return overwritten_by(node.stmt) == buffer || (node.stmt.is<If>() && losing == 2) ? Fate::Lost : Fate::Kept;
}

bool Liveness::reads_old_contents(const Stmt& stmt, const Buffer& buffer) const {
  return fate(positions_.at(stmt.id()), buffer) == Fate::Read;
}

bool Liveness::is_handed_over(size_t position, const Buffer& buffer) const {
  if (buffer->scope != Scope::Shared || !any_signals_) return false;
  for (; position != 0; position = nodes_[position].parent) {
    const Node& team = nodes_[position];
    if (!team.stmt.is<Team>()) continue;
    for (size_t use = next_use(0, buffer); use != SIZE_MAX; use = next_use(use + 1, buffer)) {
      if (use >= position && use < team.end) {
        use = team.end - 1;
      } else if (itself_reads(nodes_[use].stmt, buffer)) {
        return true;
      }
    }
  }
  return false;
}

bool Liveness::is_live_after(const Stmt& point, const Buffer& buffer) const {
  const auto found = positions_.find(point.id());
  if (found == positions_.end() || nodes_[found->second].recurs || is_handed_over(found->second, buffer)) return true;
  bool may_jump = false;
  for (size_t at = found->second; at != 0; at = nodes_[at].parent) {
    const Node& parent = nodes_[nodes_[at].parent];
    if (parent.stmt.is<Block>()) {
      const Fate next = fate_in_sequence(nodes_[at].end, parent.end, buffer, may_jump);
      if (next != Fate::Kept) return next == Fate::Read;
    } else if (parent.stmt.is<For, While>()) {
      may_jump = false;
      const bool new_block = parent.stmt.is<For>() && parent.stmt.as<For>()->kind == For::Kind::Blocks;
      if (!new_block && fate(nodes_[at].parent, buffer) == Fate::Read) return true;
    }
  }
  return false;
}

}  // namespace tegula
