#include "builder/builder.h"

#include <gtest/gtest.h>

#include "builder/control.h"
#include "builder/copies.h"
#include "ir/verify.h"

namespace tegula::builder {
namespace {

TEST(Builder, MakesAProgramWithoutPython) {
  Builder builder("stage", {});
  const Var length("length");
  const Buffer tensor = make_tensor("X", DType::Float32, {length}, {}, {});
  builder.add_parameter({tensor});
  const Expr block = builder.open_launch({(length + 127) / 128}, {32}, {"block"})[0];
  const Buffer tile = allocate(builder, "tile", DType::Float16, Scope::Shared, {64});
  const Expr half = open_pipelined(builder, "half", {0, 2, 1}, {.stages = 2});
  copy(builder, subscript(Operand::whole(tensor), {{block * 128 + half * 64}}, &builder, {}), Operand::whole(tile));
  builder.close();
  builder.close();
  const Program program = builder.finish({0});

  verify(program, "the builder");
  ASSERT_EQ(program.symbols.size(), 1);
  const auto* loop = program.launches.at(0).body.as<For>();
  ASSERT_TRUE(loop && loop->body.is<Copy>());
  EXPECT_EQ(loop->stages, 2);
  EXPECT_EQ(loop->body.as<Copy>()->from.extents, Shape{64});
}

}  // namespace
}  // namespace tegula::builder
