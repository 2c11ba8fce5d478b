#include "builder/ordering.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "builder/copies.h"
#include "builder/tiles.h"
#include "ir/loops.h"

namespace tegula::builder {
namespace {

/// An element as two integers. The larger key comes first, and of equal keys the smaller tag. A tag is twice the
/// element's place, plus its sign bit, which the key of a zero or a NaN does not keep.
struct Ranked {
  Expr key, tag;
};

Expr precedes(const Ranked& a, const Ranked& b) {
  return either(a.key > b.key, both(equal(a.key, b.key), a.tag < b.tag));
}

/// Turns elements into keys and back. Integers compare exactly on every target, whatever fast math does to floats.
class RankCode {
 public:
  RankCode(DType type, const Ordering& ordering)
      : type_(type),
        is_wide_(bits_of(type) == 64),
        descending_(ordering.descending),
        nan_is_least_(ordering.kind == Ordering::Kind::Extreme && !ordering.descending) {}

  DType key_type() const { return is_wide_ ? DType::Int64 : DType::Int32; }
  /// What comes after every element.
  Ranked last() const { return {sign_bit(), integer(INT32_MAX)}; }

  Ranked encode(const Expr& value, const Expr& place) const {
    if (!is_float(type_)) {
      const Expr key = flips_sign() ? reinterpret(key_type(), value) ^ sign_bit() : cast(key_type(), value);
      return {directed(key), place * 2};
    }
    const Expr bits = reinterpret(key_type(), cast(float_type(), value));
    const Expr size = binary(Op::BitAnd, bits, largest());
    const Expr infinity = integer(is_wide_ ? int64_t{0x7ff} << 52 : int64_t{0xff} << 23, key_type());
    const Expr nan = nan_is_least_ ? unary(Op::Negate, largest()) : largest();
    const Expr key = select(size > infinity, nan, select(bits < 0, unary(Op::Negate, size), size));
    return {directed(key), place * 2 + cast(DType::Int32, bits < 0)};
  }

  Expr value_of(const Ranked& ranked) const {
    const Expr key = directed(ranked.key);
    if (!is_float(type_)) return flips_sign() ? reinterpret(type_, key ^ sign_bit()) : cast(type_, key);
    const Expr size = select(key < 0, unary(Op::Negate, key), key);
    return reinterpret(float_type(), select(equal(ranked.tag % 2, 1), size ^ sign_bit(), size));
  }
  DType value_type() const { return is_float(type_) ? float_type() : type_; }

 private:
  DType float_type() const { return is_wide_ ? DType::Float64 : DType::Float32; }
  Expr sign_bit() const { return integer(is_wide_ ? INT64_MIN : INT32_MIN, key_type()); }
  Expr largest() const { return integer(is_wide_ ? INT64_MAX : INT32_MAX, key_type()); }
  bool flips_sign() const { return is_unsigned(type_) && bits_of(type_) >= 32; }
  Expr directed(const Expr& key) const { return descending_ ? key : unary(Op::BitNot, key); }

  DType type_;
  bool is_wide_, descending_, nan_is_least_;
};

/// A tile of keys, and one of their tags.
struct RankedTile {
  Buffer keys, tags;

  Ranked at(const Exprs& index) const { return {load({keys, index}), load({tags, index})}; }
};

/// Orders the lines of one fragment, and keeps the first `count` elements of each.
class LineSorter {
 public:
  LineSorter(Builder& builder, Buffer source, const RankCode& code, int axis, int64_t count)
      : builder_(builder), source_(std::move(source)), code_(code), axis_(axis), count_(count) {}

  /// Gives a tile whose lines start with those elements.
  RankedTile run() {
    const int levels = static_cast<int>(std::bit_width(static_cast<uint64_t>(length() - 1)));
    // A round of selection makes two reductions, each of which costs about as much as a pass of the network.
    return count_ == 1 || 2 * count_ <= levels * (levels + 1) / 2 ? by_selection() : by_network(levels);
  }

 private:
  int64_t length() const { return constant_shape(source_)[axis_]; }
  Shape lines_of(int64_t length) const {
    Shape shape = constant_shape(source_);
    shape[axis_] = length;
    return shape;
  }
  Exprs moved(Exprs index, const Expr& place) const {
    index[axis_] = place;
    return index;
  }
  RankedTile make_tile(const std::string& role, Scope scope, int64_t length) const {
    const Shape shape = lines_of(length);
    const auto make = [&](const char* part, DType type) {
      return allocate(builder_, text("{}_{}_{}", source_->name, role, part), type, scope, {shape.begin(), shape.end()});
    };
    return {make("keys", code_.key_type()), make("tags", DType::Int32)};
  }
  Stmt put(const RankedTile& tile, const Exprs& index, const Ranked& value) const {
    return block(
        {assign({tile.keys, index}, value.key, builder_.where), assign({tile.tags, index}, value.tag, builder_.where)});
  }
  Stmt each(int64_t length, const std::function<Stmt(const Exprs&)>& body) const {
    return parallel(lines_of(length), body, builder_.where);
  }
  Stmt rank_into(const RankedTile& tile) const {
    return each(length(), [&](const Exprs& at) { return put(tile, at, code_.encode(load({source_, at}), at[axis_])); });
  }

  /// In registers: each round finds the first of the elements that are left, and strikes it out.
  RankedTile by_selection() const {
    const SourceLocation where = builder_.where;
    const RankedTile left = make_tile("left", Scope::Fragment, length());
    const RankedTile best = make_tile("best", Scope::Fragment, 1);
    const RankedTile found = count_ > 1 ? make_tile("found", Scope::Fragment, count_) : best;
    const Buffer tied = allocate(builder_, source_->name + "_tied", DType::Int32, Scope::Fragment, left.tags->shape);
    const auto best_of = [&](const Exprs& at) { return best.at(moved(at, 0)); };
    const auto mark_ties = [&](const Exprs& at) {
      return assign({tied, at}, select(equal(left.at(at).key, best_of(at).key), left.at(at).tag, code_.last().tag),
                    where);
    };
    const auto strike_out = [&](const Exprs& at) {
      return when(equal(left.at(at).tag, best_of(at).tag), put(left, at, code_.last()));
    };
    const auto one_round = [&](const Expr& round) {
      // Constant indices keep `found` in the registers of the threads that hold the line's best.
      const auto keep = [&](const Exprs& at) {
        const auto try_place = [&](const Expr& place) {
          return when(equal(place, round), put(found, moved(at, place), best_of(at)));
        };
        return repeat("place", count_, try_place, For::kUnrollFully);
      };
      return block({{Reduce{left.keys, best.keys, axis_, Combiner::Max}, where},
                    each(length(), mark_ties),
                    {Reduce{tied, best.tags, axis_, Combiner::Min}, where},
                    count_ > 1 ? block({each(1, keep), each(length(), strike_out)}) : Stmt()});
    };
    builder_.emit(block({rank_into(left), repeat("round", count_, one_round)}));
    return found;
  }

  /// In shared memory: a bitonic network whose comparisons all face one way. Places past the end of a line would
  /// never move, so they need no padding.
  RankedTile by_network(int levels) const {
    const SourceLocation where = builder_.where;
    const RankedTile work = make_tile("sorted", Scope::Shared, length());
    const auto one_pass = [&](const Expr& level, const Expr& step) {
      const Expr reach = binary(Op::ShiftLeft, 1, level - step);
      const auto exchange = [&](const Exprs& at) {
        const Var low("low");
        const Var high("high");
        const Var keys[] = {Var("key", code_.key_type()), Var("key", code_.key_type())};
        const Var tags[] = {Var("tag"), Var("tag")};
        const Exprs places[] = {moved(at, low), moved(at, high)};
        Stmts steps;
        for (const int side : {0, 1}) {
          steps.emplace_back(Let{keys[side], work.at(places[side]).key}, where);
          steps.emplace_back(Let{tags[side], work.at(places[side]).tag}, where);
        }
        const Ranked first{keys[0], tags[0]};
        const Ranked second{keys[1], tags[1]};
        steps.push_back(
            when(precedes(second, first), block({put(work, places[0], second), put(work, places[1], first)})));
        // A level's first pass mirrors each run, which makes its two sorted halves bitonic.
        return block({{Let{low, at[axis_] * 2 - binary(Op::BitAnd, at[axis_], reach - 1)}, where},
                      {Let{high, low ^ select(equal(step, 0), reach * 2 - 1, reach)}, where},
                      when(high < length(), block(steps))});
      };
      return each(int64_t{1} << (levels - 1), exchange);
    };
    const auto one_level = [&](const Expr& level) {
      return repeat("step", level + 1, [&](const Expr& step) { return one_pass(level, step); });
    };
    builder_.emit(block({rank_into(work), repeat("level", levels, one_level)}));
    return work;
  }

  Builder& builder_;
  Buffer source_;
  RankCode code_;
  int axis_;
  int64_t count_;
};

Shape tile_shape(Builder& builder, const Operand& operand, const Ordering& ordering) {
  const Region region = region_of(builder, operand, ordering.operation);
  Shape shape;
  for (size_t axis = 0; axis < region.extents.size(); ++axis) {
    if (operand.extents[axis]) shape.push_back(region.extents[axis]);
  }
  return shape;
}

/// The shape of the results, with the axis. Refuses any that does not have it.
Shape ordered_shape(Builder& builder, const Operand& from, const std::vector<Operand>& results, int axis,
                    const Ordering& ordering) {
  Shape shape = tile_shape(builder, from, ordering);
  const int64_t length = shape[axis];
  const Shape first = tile_shape(builder, results.front(), ordering);
  if (ordering.kind == Ordering::Kind::Extreme) shape[axis] = 1;
  if (ordering.kind == Ordering::Kind::Leading && first.size() == shape.size()) shape[axis] = first[axis];
  if (shape[axis] > length) {
    throw Error(builder.where, "`{}` takes {} elements of each line, but those of `{}` have {}", results.front().name(),
                shape[axis], from.name(), length);
  }
  Shape dropped = shape;
  dropped.erase(dropped.begin() + axis);
  for (const Operand& result : results) {
    const Shape found = tile_shape(builder, result, ordering);
    if (found == shape || (shape[axis] == 1 && found == dropped)) continue;
    const bool may_drop = ordering.kind == Ordering::Kind::Extreme && !dropped.empty();
    throw Error(builder.where, "{} along dim {} of `{}` {} gives the shape {}, but `{}` has {}", ordering.operation,
                axis, from.name(), describe(from.shape()), describe(may_drop ? dropped : shape), result.name(),
                describe(found));
  }
  return shape;
}

void check_places(const Builder& builder, const Operand& places, int64_t length, const Ordering& ordering) {
  const DType type = declared_type(places.buffer);
  if (is_integer(type) && (bits_of(type) >= 32 || length <= int64_t{1} << (bits_of(type) - (is_signed(type) ? 1 : 0))))
    return;
  throw Error(builder.where, "{} gives indices up to {}, but `{}` is {}", ordering.operation, length - 1, places.name(),
              name_of(type))
      .hint("make it int32");
}

}  // namespace

void order(Builder& builder, const Operand& from, const std::optional<Operand>& values,
           const std::optional<Operand>& places, const Ordering& ordering) {
  builder.require_team(ordering.operation);
  if (from.buffer->scope != Scope::Shared && from.buffer->scope != Scope::Fragment) {
    throw Error(builder.where, "{} takes a shared buffer or a fragment, but `{}` is neither", ordering.operation,
                from.name())
        .hint("copy it to a fragment first");
  }
  std::vector<Operand> results;
  if (values) results.push_back(*values);
  if (places) results.push_back(*places);
  if (results.empty())
    throw Error(builder.where, "{} needs a buffer for its values or its indices", ordering.operation);
  const Shape whole = tile_shape(builder, from, ordering);
  const int axis = axis_of(ordering.axis, whole.size(), from, builder.where);
  const Shape shape = ordered_shape(builder, from, results, axis, ordering);
  if (places) check_places(builder, *places, whole[axis], ordering);

  const DType declared = declared_type(from.buffer);
  const DType type = bits_of(declared) >= 8 ? declared : is_float(declared) ? DType::Float32 : DType::Int32;
  Buffer source = from.buffer;
  if (!from.is_whole || type != declared) {
    source = allocate(builder, from.name(), type, Scope::Fragment, {whole.begin(), whole.end()});
    copy(builder, from, Operand::whole(source));
  }
  const RankCode code(type, ordering);
  const RankedTile found = LineSorter(builder, source, code, axis, shape[axis]).run();
  const auto deliver = [&](const Operand& to, DType held, const std::function<Expr(const Ranked&)>& part) {
    Shape extents = tile_shape(builder, to, ordering);
    const bool lacks_axis = extents.size() < shape.size() && !extents.empty();
    if (extents.empty()) extents = shape;
    const Buffer tile = allocate(builder, to.name(), held, Scope::Fragment, {extents.begin(), extents.end()});
    const auto fetch = [&](const Exprs& at) {
      Exprs index = at;
      if (lacks_axis) index.insert(index.begin() + axis, Expr(0));
      return assign({tile, at}, part(found.at(index)), builder.where);
    };
    builder.emit(parallel(extents, fetch, builder.where));
    copy(builder, Operand::whole(tile), to);
  };
  if (values) deliver(*values, code.value_type(), [&](const Ranked& ranked) { return code.value_of(ranked); });
  if (places) deliver(*places, DType::Int32, [](const Ranked& ranked) { return ranked.tag / 2; });
}

}  // namespace tegula::builder
