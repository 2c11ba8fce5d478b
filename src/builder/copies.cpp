#include "builder/copies.h"

#include <algorithm>

#include "builder/control.h"
#include "builder/reducers.h"
#include "builder/scalars.h"
#include "builder/threads.h"
#include "ir/loops.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

/// One side of a transfer: a corner, and the buffer's axis along which each axis of the transfer runs.
struct Side {
  Buffer buffer;
  Exprs starts;
  std::vector<size_t> axes;

  Element at(const Exprs& coordinates) const {
    Element element{buffer, starts};
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      element.indices[axes[axis]] = starts[axes[axis]] + coordinates[axis];
    }
    return element;
  }
  /// An extent for each axis of the buffer.
  Exprs box(const Exprs& extents) const {
    Exprs all(starts.size(), 1);
    for (size_t axis = 0; axis < axes.size(); ++axis) all[axes[axis]] = extents[axis];
    return all;
  }
  Region region(const Exprs& extents) const {
    Region result{buffer, starts};
    for (const Expr& extent : box(extents)) result.extents.push_back(*extent.constant());
    return result;
  }
};

struct Transfer {
  Side from, to;
  Exprs extents;

  bool is_per_thread() const { return from.buffer->scope == Scope::Local || to.buffer->scope == Scope::Local; }
  bool is_constant() const {
    return std::ranges::all_of(extents, [](const Expr& extent) { return extent.constant() > 0; });
  }
};

/// The side of a box with these extents, and those of them that are not 1. An axis of 1 stays if the same axis of
/// `facing` is known only at run time.
std::pair<Side, Exprs> squeeze(const Operand& operand, const Exprs& box, const Exprs& facing = {}) {
  std::pair<Side, Exprs> result{{operand.buffer, operand.starts}, {}};
  for (size_t axis = 0; axis < box.size(); ++axis) {
    if (box[axis].is(1) && (facing.size() != box.size() || facing[axis].constant())) continue;
    result.first.axes.push_back(axis);
    result.second.push_back(box[axis]);
  }
  return result;
}

/// A point takes the other side's extents on its last axes.
Exprs box_of(const Operand& operand, const Operand& other, std::string_view operation, const SourceLocation& where) {
  if (!operand.is_point()) return operand.box();
  Exprs box = other.box();
  const size_t rank = operand.starts.size();
  while (box.size() > rank && box.front().is(1)) box.erase(box.begin());
  if (box.size() > rank) std::erase_if(box, [](const Expr& extent) { return extent.is(1); });
  if (box.size() > rank) {
    throw Error(where, "{} cannot lay {} of `{}` over `{}`, which has the shape {}", operation, describe(other.shape()),
                other.name(), operand.name(), describe(operand.buffer->shape));
  }
  box.insert(box.begin(), rank - box.size(), 1);
  return box;
}

int nearness(const Buffer& buffer) {
  if (buffer->scope == Scope::Global) return 0;
  return buffer->scope == Scope::Shared ? 1 : 2;
}

/// Resolves the corners, and checks that the threads which work together agree on them.
Transfer settled(Builder& builder, Transfer transfer, std::string_view operation) {
  const bool together = !transfer.is_per_thread();
  if (together) builder.require_team(operation);
  const auto settle = [&](Exprs& values) {
    if (!together) return;
    for (Expr& value : values) value = agreed(builder, value, text("a bound in {}", operation), builder.where);
  };
  for (Side* side : {&transfer.from, &transfer.to}) {
    if (!side->buffer->arrivals.empty()) {
      throw Error(builder.where, "{} cannot work on the barrier `{}`", operation, side->buffer->name);
    }
    side->starts = resolve_starts(builder, side->buffer, side->starts, side->box(transfer.extents));
    settle(side->starts);
  }
  settle(transfer.extents);
  return transfer;
}

Transfer pair_up(Builder& builder, const Operand& source, const Operand& target, std::string_view operation) {
  builder.launch(operation);
  const Operand from = pinned(builder, source);
  const Operand to = pinned(builder, target);
  const auto mismatch = [&] {
    return Error(builder.where, "{} cannot pair {} of `{}` with {} of `{}`", operation, describe(from.shape()),
                 from.name(), describe(to.shape()), to.name());
  };
  const auto differ = [&](const Expr& a, const Expr& b) { return builder.facts().prove(negation(equal(a, b))); };
  if (from.is_whole && to.is_whole && !std::ranges::equal(from.extents, to.extents, std::not_fn(differ))) {
    throw mismatch().hint("whole buffers must have equal shapes; give a corner, such as A[0, 0], or a slice");
  }
  auto [reading, available] = squeeze(from, box_of(from, to, operation, builder.where));
  auto [writing, room] = squeeze(to, box_of(to, from, operation, builder.where));
  if (available.size() != room.size() && !from.is_point() && !to.is_point()) {
    // A tile's size may be 1 in one configuration of a kernel.
    if (from.buffer->scope != Scope::Global) std::tie(reading, available) = squeeze(from, from.box(), to.box());
    if (to.buffer->scope != Scope::Global) std::tie(writing, room) = squeeze(to, to.box(), from.box());
  }
  if (available.size() != room.size()) {
    throw mismatch().hint("the extents other than 1 pair up in order; a copy never broadcasts");
  }
  const bool loads = nearness(to.buffer) > nearness(from.buffer);
  Transfer transfer{reading, writing, room};
  for (size_t axis = 0; axis < room.size(); ++axis) {
    if (!loads) {
      const bool equal_extents = same(available[axis], room[axis]);
      transfer.extents[axis] =
          builder.facts().simplify(equal_extents ? room[axis] : minimum(available[axis], room[axis]));
    } else if (builder.facts().prove(available[axis] > room[axis])) {
      throw mismatch().hint("the source is longer than the tile");
    }
  }
  return settled(builder, transfer, operation);
}

/// The transfer of a scalar to each element of `operand`.
Transfer spread_over(Builder& builder, const Operand& operand, std::string_view operation) {
  builder.launch(operation);
  const Operand to = pinned(builder, operand);
  const auto [side, extents] = squeeze(to, to.box());
  return settled(builder, {side, side, extents}, operation);
}

/// Runs `body` once for each point of the transfer.
Stmt loop_over(Builder& builder, const Transfer& transfer, const CopyOptions& options,
               const std::function<Stmt(const Exprs&)>& body) {
  if (transfer.is_per_thread()) {
    if (options.layout)
      throw Error(builder.where, "loop_layout cannot apply to a local buffer, which one thread moves");
    return serial_nest(transfer.extents, body, builder.where);
  }
  Parallel loop{.coalesced_width = options.coalesced_width};
  Expr inside = boolean(true);
  for (size_t axis = 0; axis < transfer.extents.size(); ++axis) {
    const Expr& extent = transfer.extents[axis];
    // A loop of constant extents with a guard can follow a fragment's layout.
    int64_t most = builder.facts().bounds(extent).most;
    bool tiled = false;
    for (const Side* side : {&transfer.from, &transfer.to}) {
      if (side->buffer->scope == Scope::Global) continue;
      most = std::min(most, *side->buffer->shape[side->axes[axis]].constant());
      tiled = true;
    }
    if (most < 1) return {};
    if (extent.constant() > INT32_MAX) {
      throw Error(builder.where, "an extent of this operation is {}, but the limit is {}", most, INT32_MAX);
    }
    loop.axes.emplace_back(text("i{}", axis));
    loop.extents.push_back(tiled ? Expr(most) : cast(DType::Int32, extent));
    if (tiled && !extent.constant()) inside = both(inside, loop.axes.back() < extent);
  }
  loop.body = when(inside, body({loop.axes.begin(), loop.axes.end()}));
  if (loop.axes.empty())
    return parallel(
        {}, [&](const Exprs&) { return loop.body; }, builder.where);
  if (options.layout) apply_loop_layout(builder, loop, *options.layout, builder.where);
  return with_checked_extents(builder, loop, builder.where);
}

/// The first bit of a side's box in its storage, and one past its last.
std::pair<Expr, Expr> bits_spanned(const Side& side, const Exprs& extents) {
  const Exprs box = side.box(extents);
  Expr first = integer(0, DType::Int64);
  Expr last = first;
  for (size_t axis = 0; axis < box.size(); ++axis) {
    first = first * side.buffer->shape[axis] + side.starts[axis];
    last = last * side.buffer->shape[axis] + side.starts[axis] + box[axis] - 1;
  }
  const int bits = bits_of(side.buffer->type);
  return {first * bits, (last + 1) * bits};
}

/// Whether equal indices of the two sides name the same bits.
bool lie_alike(const Transfer& transfer) {
  const auto& [from, to, extents] = transfer;
  return same(from.buffer->shape, to.buffer->shape) && bits_of(from.buffer->type) == bits_of(to.buffer->type);
}

/// A condition under which no point of a transfer within one buffer writes what another reads.
Expr points_are_independent(const Transfer& transfer, const Facts& facts) {
  const auto& [from, to, extents] = transfer;
  if (!lie_alike(transfer)) {
    const auto [read_first, read_end] = bits_spanned(from, extents);
    const auto [written_first, written_end] = bits_spanned(to, extents);
    return either(read_end <= written_first, written_end <= read_first);
  }
  const Exprs read = from.box(extents);
  const Exprs written = to.box(extents);
  Expr apart = boolean(false);
  Expr in_place = boolean(from.axes == to.axes);
  Expr drift = 0;
  for (size_t axis = 0; axis < read.size(); ++axis) {
    const Expr shift = to.starts[axis] - from.starts[axis];
    apart = either(apart, either(shift >= read[axis], shift + written[axis] <= 0));
    // Boxes a multiple of their extent apart either coincide on this axis or do not meet.
    const int64_t extent = read[axis].constant().value_or(0);
    if (extent < 1 || !facts.divisible(shift, extent)) in_place = both(in_place, equal(shift, 0));
    drift = drift + shift;
  }
  // A row and a column that start on one antidiagonal cross at the same point of each.
  return either(either(apart, in_place), extents.size() == 1 ? equal(drift, 0) : boolean(extents.empty()));
}

/// Whether two differently shaped views are proved to pair each element with itself, or to use different parts of every
/// row.
bool keep_apart_in_rows(const Transfer& transfer, Facts facts) {
  Exprs point;
  for (const Expr& extent : transfer.extents) facts = facts.within(point.emplace_back(Var("i", extent->type)), extent);
  const auto first_bit = [&](const Side& side) {
    return bits_spanned({side.buffer, side.at(point).indices}, {}).first;
  };
  const Expr read = first_bit(transfer.from);
  const Expr written = first_bit(transfer.to);
  const int read_bits = bits_of(transfer.from.buffer->type);
  const int written_bits = bits_of(transfer.to.buffer->type);
  if (read_bits == written_bits && facts.prove(equal(read, written))) return true;
  for (const Side* side : {&transfer.from, &transfer.to}) {
    Expr pitch = integer(bits_of(side->buffer->type), DType::Int64);
    for (size_t axis = side->starts.size(); axis-- > 1;) {
      pitch = pitch * side->buffer->shape[axis];
      if (pitch.constant().value_or(0) < 1) break;
      const Interval reads = facts.bounds(read % pitch);
      const Interval writes = facts.bounds(written % pitch);
      if (std::max(reads.most + read_bits, writes.most + written_bits) > pitch->integer) continue;
      if (reads.most + read_bits <= writes.least || writes.most + written_bits <= reads.least) return true;
    }
  }
  return false;
}

/// A part of a new workspace that only this block uses, with room for the transfer's source.
Side room_in_workspace(Builder& builder, const Transfer& transfer, const Shape& most) {
  const Launch& launch = builder.launch("a copy");
  const Buffer& source = transfer.from.buffer;
  BufferNode node{.name = source->name + "_copy", .type = carrier(source->type), .where = builder.where};
  Side room{.starts = {launch.blocks.begin(), launch.blocks.end()}};
  for (const Expr& blocks : launch.grid) node.shape.push_back(maximum(blocks, 0));
  for (size_t axis = 0; axis < most.size(); ++axis) {
    const Expr& extent = transfer.extents[axis];
    const Expr& length = source->shape[transfer.from.axes[axis]];
    const Expr limit = builder.is_known_at_call(length) ? minimum(length, most[axis]) : Expr(most[axis]);
    room.axes.push_back(node.shape.size());
    room.starts.emplace_back(0);
    node.shape.push_back(builder.is_known_at_call(extent) ? maximum(extent, 0) : limit);
  }
  room.buffer = make_buffer(std::move(node));
  builder.add_hidden_workspace(room.buffer);
  return room;
}

using Deliver = std::function<Stmt(const Element&, const Expr&)>;

Stmt each_point(Builder& builder, const Transfer& transfer, const CopyOptions& options, const Deliver& deliver) {
  return loop_over(builder, transfer, options, [&](const Exprs& point) {
    return deliver(transfer.to.at(point), read(transfer.from.at(point), builder.where));
  });
}

/// Moves a box along itself in one thread, starting from the end that it moves toward.
Stmt slide(Builder& builder, const Transfer& transfer, const Deliver& deliver) {
  Expr backward = boolean(false);
  for (size_t axis = transfer.from.starts.size(); axis-- > 0;) {
    const Expr shift = transfer.to.starts[axis] - transfer.from.starts[axis];
    backward = either(shift > 0, both(equal(shift, 0), backward));
  }
  const auto move = [&](Exprs point) {
    for (size_t axis = 0; axis < point.size(); ++axis) {
      point[axis] = select(backward, transfer.extents[axis] - 1 - point[axis], point[axis]);
    }
    return deliver(transfer.to.at(point), read(transfer.from.at(point), builder.where));
  };
  return parallel(
      {}, [&](const Exprs&) { return serial_nest(transfer.extents, move, builder.where); }, builder.where);
}

/// Gives `direct`, which runs the points of `transfer` in any order, if that is safe. Otherwise gives what delivers the
/// elements that the source had before any was written.
Stmt despite_overlap(Builder& builder, const Transfer& transfer, const CopyOptions& options, const Deliver& deliver,
                     const Stmt& direct) {
  constexpr int64_t kMostKeptElements = 16384;
  const Buffer& source = transfer.from.buffer;
  if (!direct || root(source) != root(transfer.to.buffer)) return direct;
  const Expr independent = builder.facts().simplify(points_are_independent(transfer, builder.facts()));
  if (independent.is(1)) return direct;

  const bool is_global = source->scope == Scope::Global;
  Shape shape;
  for (size_t axis = 0; axis < transfer.extents.size(); ++axis) {
    const int64_t length = is_global ? INT32_MAX : *source->shape[transfer.from.axes[axis]].constant();
    shape.push_back(std::clamp<int64_t>(builder.facts().bounds(transfer.extents[axis]).most, 1, length));
  }
  const auto keep = [&](const Element& to, const Expr& value) { return assign(to, value, builder.where); };
  const auto by_way_of = [&](const Side& kept) {
    return block({each_point(builder, {transfer.from, kept, transfer.extents}, options, keep),
                  each_point(builder, {kept, transfer.to, transfer.extents}, options, deliver)});
  };
  if (is_global && volume(shape) > kMostKeptElements) {
    if (!lie_alike(transfer)) {
      if (keep_apart_in_rows(transfer, builder.facts())) return direct;
    } else if (transfer.from.axes == transfer.to.axes) {
      return {If{independent, direct, slide(builder, transfer, deliver)}, builder.where};
    } else if (!independent.is(0)) {
      return block({builder.require({independent, text("the two parts of `{}` overlap", source->name)}), direct});
    }
    return by_way_of(room_in_workspace(builder, transfer, shape));
  }
  const Scope scope = transfer.is_per_thread() ? Scope::Local : Scope::Fragment;
  Side kept{make_buffer(source->name + "_copy", carrier(source->type), scope, shape.empty() ? Shape{1} : shape,
                        builder.where)};
  kept.starts.assign(kept.buffer->shape.size(), 0);
  for (size_t axis = 0; axis < shape.size(); ++axis) kept.axes.push_back(axis);
  builder.top().buffers.insert(kept.buffer);
  return block({scope == Scope::Local ? Stmt(Allocate{kept.buffer}, builder.where) : Stmt(), by_way_of(kept)});
}

/// Whether a Copy statement can express the transfer.
bool is_plain(const Transfer& transfer) {
  const DType target = declared_type(transfer.to.buffer);
  return transfer.is_constant() && !transfer.is_per_thread() && bits_of(transfer.from.buffer->type) >= 8 &&
         bits_of(transfer.to.buffer->type) >= 8 &&
         (bits_of(target) >= 8 || target == declared_type(transfer.from.buffer));
}

Copy as_copy(Builder& builder, const Transfer& transfer, const CopyOptions& options) {
  Copy node{.from = transfer.from.region(transfer.extents),
            .to = transfer.to.region(transfer.extents),
            .coalesced_width = options.coalesced_width,
            .allow_bulk = options.allow_bulk,
            .eviction = options.eviction};
  if (options.layout) {
    node.layout = options.layout->fitted(node.from.squeezed(), static_cast<int>(builder.top().threads.size()),
                                         "loop_layout", builder.where);
  }
  return node;
}

Stmt atomic_at(Builder& builder, Atomic::Kind kind, const Element& element, const Expr& value, MemoryOrder order,
               const Var& previous = {}) {
  const Buffer& buffer = element.buffer;
  const DType type = declared_type(buffer);
  if (nearness(buffer) > 1 || !buffer->arrivals.empty()) {
    throw Error(builder.where, "atomics work on global or shared memory, but `{}` is neither", buffer->name);
  }
  if (bits_of(type) < 8)
    throw UnsupportedError(builder.where, "`{}` is {}, which has no atomics", buffer->name, name_of(type));
  if (kind == Atomic::Kind::BitOr && is_float(type)) {
    throw Error(builder.where, "T.atomic_or takes integers, but `{}` is {}", buffer->name, name_of(type));
  }
  return {Atomic{kind, element, value ? convert(value, type) : value, previous, order}, builder.where};
}

}  // namespace

Stmt serial_nest(const Exprs& extents, const std::function<Stmt(const Exprs&)>& body, const SourceLocation& where) {
  std::vector<Var> axes;
  for (const Expr& extent : extents) axes.emplace_back(text("i{}", axes.size()), extent->type);
  Stmt nest = body({axes.begin(), axes.end()});
  for (size_t axis = axes.size(); axis-- > 0;) nest = {For{axes[axis], extents[axis], nest}, where};
  return nest;
}

void copy(Builder& builder, const Operand& from, const Operand& to, const CopyOptions& options) {
  if (from.is_point() && to.is_point()) {
    return store(builder, to, read(element_at(builder, from, "T.copy"), builder.where));
  }
  const Transfer transfer = pair_up(builder, from, to, "T.copy");
  const auto deliver = [&](const Element& element, const Expr& value) { return write(builder, element, value); };
  const Stmt direct = is_plain(transfer) ? Stmt(as_copy(builder, transfer, options), builder.where)
                                         : each_point(builder, transfer, options, deliver);
  builder.emit(despite_overlap(builder, transfer, options, deliver, direct));
}

void start_bulk_copy(Builder& builder, const Operand& from, const Operand& to, const std::optional<Operand>& barrier,
                     Eviction eviction) {
  const bool loads = from.buffer->scope == Scope::Global && to.buffer->scope == Scope::Shared;
  if (!loads && (from.buffer->scope != Scope::Shared || to.buffer->scope != Scope::Global)) {
    throw Error(builder.where, "T.tma_copy moves between global and shared memory, not from `{}` to `{}`", from.name(),
                to.name());
  }
  if (loads && !barrier) throw Error(builder.where, "T.tma_copy into `{}` needs barrier=", to.name());
  const Transfer transfer = pair_up(builder, from, to, "T.tma_copy");
  if (!is_plain(transfer) || from.buffer->type != to.buffer->type) {
    throw UnsupportedError(builder.where, "T.tma_copy from `{}` to `{}` needs constant extents and one unpacked dtype",
                           from.name(), to.name())
        .hint("use T.copy");
  }
  BulkCopy node{transfer.from.region(transfer.extents), transfer.to.region(transfer.extents), eviction};
  if (loads) node.barrier = barrier_at(builder, pinned(builder, *barrier), "T.tma_copy");
  builder.emit({node, builder.where});
}

void start_bulk_copies(Builder& builder, const Operand& from, const Operand& to, const std::optional<Operand>& barrier,
                       Eviction eviction, std::optional<int> group_threads, bool arrives) {
  if (group_threads && (*group_threads < 1 || *group_threads % kLanes != 0)) {
    throw Error(builder.where, "leader_scope_threads must be a positive multiple of {}, not {}", kLanes,
                *group_threads);
  }
  const Launch& launch = builder.launch("T.tma_copy");
  const auto is_agreed = [&](const Expr& start) { return static_cast<bool>(if_agreed(builder, start)); };
  const bool is_one_box = std::ranges::all_of(from.starts, is_agreed) && std::ranges::all_of(to.starts, is_agreed);
  if (!arrives && (!group_threads || is_one_box)) return start_bulk_copy(builder, from, to, barrier, eviction);

  const int size = group_threads.value_or(launch.threads);
  std::map<int, int> leaders;
  for (const int thread : builder.top().threads) leaders.try_emplace(thread / size, thread);
  for (const auto& [group, leader] : leaders) {
    open_if(builder, arrives ? equal(launch.thread, leader) : equal(launch.thread / size, group));
    start_bulk_copy(builder, from, to, barrier, eviction);
    if (arrives && barrier) arrive(builder, *barrier);
    builder.close();
  }
}

void fill(Builder& builder, const Operand& to, const Expr& value) {
  if (builder.notes.reducers.contains(to.buffer)) return start_reducer(builder, to, value);
  if (to.is_point()) return store(builder, to, value);
  const Transfer transfer = spread_over(builder, to, "T.fill");
  Expr constant = builder.snapshot("value", convert(value, declared_type(to.buffer)));
  if (!transfer.is_per_thread()) constant = agreed(builder, constant, "the value of T.fill", builder.where);
  if (is_plain(transfer)) {
    return builder.emit({Fill{transfer.to.region(transfer.extents), constant}, builder.where});
  }
  builder.emit(loop_over(builder, transfer, {},
                         [&](const Exprs& point) { return write(builder, transfer.to.at(point), constant); }));
}

void transpose(Builder& builder, const Operand& source, const Operand& target) {
  builder.require_team("T.transpose");
  const Region from = region_of(builder, source, "T.transpose");
  const Region to = region_of(builder, target, "T.transpose");
  // Axes of extent 1 do not affect the order of the elements, so the shapes are compared without them.
  const auto swapped = [](Shape shape) {
    if (shape.size() >= 2) std::swap(shape.end()[-1], shape.end()[-2]);
    return shape;
  };
  Shape turned = swapped(from.extents);
  std::erase(turned, 1);
  if (from.extents.size() < 2 || turned != to.squeezed()) {
    throw Error(builder.where, "T.transpose of {} of `{}` does not give {} of `{}`", describe(source.shape()),
                source.name(), describe(target.shape()), target.name());
  }
  if (root(from.buffer) == root(to.buffer) && same(from.starts, to.starts)) {
    throw Error(builder.where, "T.transpose cannot work in place on `{}`", source.name());
  }
  const bool swaps = from.extents.end()[-1] > 1 && from.extents.end()[-2] > 1;
  const auto side_of = [](const Region& region) {
    return squeeze({region.buffer, region.starts}, {region.extents.begin(), region.extents.end()}).first;
  };
  Transfer transfer{side_of(from), side_of(to), {turned.begin(), turned.end()}};
  if (swaps) std::swap(transfer.from.axes.end()[-1], transfer.from.axes.end()[-2]);
  const auto deliver = [&](const Element& element, const Expr& value) { return write(builder, element, value); };
  const auto move = [&](const Exprs& point) { return deliver(transfer.to.at(point), load(transfer.from.at(point))); };
  builder.emit(despite_overlap(builder, transfer, {}, deliver, parallel(turned, move, builder.where)));
}

void im2col(Builder& builder, const Operand& image, const Operand& columns, const Expr& row_step,
            const Expr& column_step, const Convolution& convolution) {
  builder.require_team("T.im2col");
  const Buffer source = whole_buffer(builder, image, "T.im2col");
  const Region tile = region_of(builder, columns, "T.im2col");
  if (source->scope != Scope::Global || source->shape.size() != 4 || tile.extents.size() < 2 ||
      volume(tile.extents) != tile.extents.end()[-2] * tile.extents.back()) {
    throw Error(builder.where, "T.im2col takes a global image of 4 axes and a tile of 2, not `{}` {} and `{}` {}",
                image.name(), describe(image.shape()), columns.name(), describe(columns.shape()));
  }
  const auto number = [&](const Expr& value, const char* name, int least) {
    const Expr index = builder.snapshot(name, as_index(value, name, builder.where));
    if (index.constant().value_or(least) < least) throw Error(builder.where, "{} must be at least {}", name, least);
    return index;
  };
  const Expr kernel = number(convolution.kernel, "kernel", 1);
  const Expr stride = number(convolution.stride, "stride", 1);
  const Expr dilation = number(convolution.dilation, "dilation", 1);
  const Expr pad = number(convolution.pad, "pad", 0);
  const Shape shape{tile.extents.end()[-2], tile.extents.back()};
  const Expr top = number(row_step, "the row step", 0) * shape[0];
  const Expr left = number(column_step, "the column step", 0) * shape[1];
  const auto outputs = [&](const Expr& size) { return (size + pad * 2 - dilation * (kernel - 1) - 1) / stride + 1; };
  const Expr height = number(outputs(source->shape[1]), "the output's height", 1);
  const Expr width = number(outputs(source->shape[2]), "the output's width", 1);
  const Expr channels = number(source->shape[3], "the number of channels", 1);
  const auto gather = [&](const Exprs& point) {
    const Expr row = top + point[0];
    const Expr column = left + point[1];
    const Expr tap = column / channels;
    const Expr y = row / width % height * stride + tap / kernel * dilation - pad;
    const Expr x = row % width * stride + tap % kernel * dilation - pad;
    const Expr batch = select(tap < kernel * kernel, row / (width * height), -1);
    return write(builder, tile.at(point[0], point[1]), read({source, {batch, y, x, column % channels}}, builder.where));
  };
  builder.emit(parallel(shape, gather, builder.where));
}

Expr atomic(Builder& builder, Atomic::Kind kind, const Operand& point, const Expr& value, MemoryOrder order,
            bool wants_previous) {
  builder.launch("an atomic");
  const Var previous = wants_previous ? Var("previous", point.buffer->type) : Var();
  builder.emit(atomic_at(builder, kind, element_at(builder, point, "this atomic"), value, order, previous));
  return previous;
}

void atomic_tile(Builder& builder, Atomic::Kind kind, const Operand& to, const std::optional<Operand>& from,
                 const Expr& value, MemoryOrder order, const CopyOptions& options) {
  const char* operation = "an atomic on a tile";
  const Transfer transfer = from ? pair_up(builder, *from, to, operation) : spread_over(builder, to, operation);
  const Expr scalar = from ? Expr() : agreed(builder, builder.snapshot("value", value), "its value", builder.where);
  const auto deliver = [&](const Element& element, const Expr& each) {
    return atomic_at(builder, kind, element, each, order);
  };
  const Stmt direct = loop_over(builder, transfer, options, [&](const Exprs& point) {
    return deliver(transfer.to.at(point), from ? read(transfer.from.at(point), builder.where) : scalar);
  });
  builder.emit(despite_overlap(builder, transfer, options, deliver, direct));
}

Element element_in_run(Builder& builder, const Operand& operand, int distance, int count) {
  Exprs box(operand.starts.size(), 1);
  box.back() = count;
  Element element{operand.buffer, resolve_starts(builder, operand.buffer, operand.starts, box)};
  element.indices.back() = element.indices.back() + distance;
  return element;
}

void atomic_run(Builder& builder, const Operand& target, const Operand& source, int count) {
  builder.launch("an atomic");
  const Operand to = pinned(builder, target);
  const Operand from = pinned(builder, source);
  const Var distance("member");
  const auto member_of = [&](const Operand& run) {
    Element element = element_in_run(builder, run, 0, count);
    element.indices.back() = element.indices.back() + cast(element.indices.back()->type, distance);
    return element;
  };
  if (root(to.buffer) == root(from.buffer)) {  // The runs may overlap, so all is read first.
    Exprs values;
    for (int member = 0; member < count; ++member) {
      values.push_back(builder.snapshot("value", read(element_in_run(builder, from, member, count), builder.where)));
    }
    for (int member = 0; member < count; ++member) {
      const Element element = element_in_run(builder, to, member, count);
      builder.emit(atomic_at(builder, Atomic::Kind::Add, element, values[member], MemoryOrder::Relaxed));
    }
    return;
  }
  const Expr value = read(member_of(from), builder.where);
  const Stmt addition = atomic_at(builder, Atomic::Kind::Add, member_of(to), value, MemoryOrder::Relaxed);
  builder.emit({For{distance, count, addition, For::Kind::Vectorized}, builder.where});
}

}  // namespace tegula::builder
