// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". The key is the seed; the counter is
// the position in the stream divided by four, then the sequence number.
#include <numbers>

#include "builder/scalars.h"
#include "builder/threads.h"
#include "ir/loops.h"

namespace tegula::builder {
namespace {

constexpr int kRounds = 10;
constexpr int64_t kMultipliers[] = {0xD2511F53, 0xCD9E8D57};
constexpr int64_t kKeySteps[] = {0x9E3779B9, 0xBB67AE85};

/// The elements of the generator's state.
enum : uint8_t { kSeed, kSequence, kPosition, kStateSize };

Expr low_half(const Expr& value) { return cast(DType::UInt32, value); }
Expr high_half(const Expr& value) { return low_half(binary(Op::ShiftRight, value, 32)); }
Expr wide(const Expr& value) { return cast(DType::UInt64, value); }

Expr uniform(Builder& builder, DType type) {
  if (type == DType::Float32) return cast(type, random_bits(builder)) * real(0x1p-32) + real(0x1p-33);
  const Expr low = wide(random_bits(builder));
  const Expr bits = low ^ binary(Op::ShiftLeft, wide(random_bits(builder)), 21);
  return cast(type, bits) * real(0x1p-53, type) + real(0x1p-54, type);
}

}  // namespace

void seed_generator(Builder& builder, const Expr& seed, const Expr& sequence, const Expr& offset) {
  const Launch& launch = builder.launch("T.rng_init");
  Expr number = wide(0);
  for (size_t axis = launch.grid.size(); axis-- > 0;)
    number = number * wide(launch.grid[axis]) + wide(launch.blocks[axis]);
  number = number * launch.threads + wide(launch.thread);
  const Buffer state = allocate(builder, "generator", DType::UInt64, Scope::Local, {int{kStateSize}});
  Stmts stores;
  for (const Expr& value : {seed, sequence ? sequence : number, offset}) {
    const Expr checked = as_index(value, "each argument of T.rng_init", builder.where);
    stores.push_back(assign({state, {static_cast<int>(stores.size())}}, checked, builder.where));
  }
  builder.emit(block(stores));
  builder.notes.generator = state;
}

Expr random_bits(Builder& builder) {
  const Buffer state = builder.notes.generator;
  const SourceLocation& where = builder.where;
  if (!state) throw Error(where, "random numbers need T.rng_init first, in the same T.Kernel");
  const auto part = [&](int index) { return load({state, {index}}); };
  const Expr position = builder.let("position", part(kPosition));
  const Buffer counter = allocate(builder, "counter", DType::UInt32, Scope::Local, {4});
  const auto word = [&](int index) { return load({counter, {index}}); };
  const auto set = [&](const Exprs& values) {
    Stmts stores;
    for (int index = 0; index < 4; ++index) stores.push_back(assign({counter, {index}}, values[index], where));
    return block(stores);
  };
  const auto mix = [&](const Expr& round) {
    const Var first("product", DType::UInt64);
    const Var second("product", DType::UInt64);
    const auto key = [&](const Expr& half, int index) {
      return half + low_half(round) * integer(kKeySteps[index], DType::UInt32);
    };
    return block({{Let{first, wide(word(0)) * integer(kMultipliers[0], DType::UInt64)}, where},
                  {Let{second, wide(word(2)) * integer(kMultipliers[1], DType::UInt64)}, where},
                  set({high_half(second) ^ word(1) ^ key(low_half(part(kSeed)), 0), low_half(second),
                       high_half(first) ^ word(3) ^ key(high_half(part(kSeed)), 1), low_half(first)})});
  };
  const Expr quartet = binary(Op::ShiftRight, position, 2);
  builder.emit(block(
      {set({low_half(quartet), high_half(quartet), low_half(part(kSequence)), high_half(part(kSequence))}),
       repeat("round", kRounds, mix, For::kUnrollFully), assign({state, {int{kPosition}}}, position + 1, where)}));
  Expr chosen = word(3);
  for (int index = 0; index < 3; ++index) {
    chosen = select(equal(binary(Op::BitAnd, position, 3), index), word(index), chosen);
  }
  return builder.let("random", chosen);
}

Expr random_real(Builder& builder, DType type, bool normal) {
  Expr first = uniform(builder, type);
  if (!normal) return first;
  const Expr radius = call(Function::Sqrt, {real(-2, type) * call(Function::Log, {first})});
  return radius * call(Function::Sin, {real(2 * std::numbers::pi, type) * uniform(builder, type)});
}

}  // namespace tegula::builder
