// The walks that go to an expression's loads alone.
#include <gtest/gtest.h>

#include "ir/buffer.h"
#include "ir/expr.h"

namespace tegula {
namespace {

TEST(Loads, AreFoundInsideIndices) {
  const Buffer data = make_buffer("data", DType::Int32, Scope::Shared, {8});
  const Buffer places = make_buffer("places", DType::Int32, Scope::Shared, {8});
  const Var i("i");
  std::vector<Buffer> seen;
  walk_loads(i * 2 + load({data, {load({places, {i}}) + 1}}), [&](const Expr& node) { seen.push_back(node->buffer); });
  EXPECT_EQ(seen, (std::vector{data, places}));
}

TEST(Loads, AreChangedOnceWhereTheirParentFolds) {
  const Buffer data = make_buffer("data", DType::Int32, Scope::Shared, {8});
  const Buffer zeros = make_buffer("zeros", DType::Int32, Scope::Shared, {8});
  const Expr changed = rewrite_loads(load({data, {2}}) + load({zeros, {0}}), [&](const Expr& node) -> Expr {
    return node->buffer == zeros ? Expr(0) : load({data, {node->operands[0] + 1}});
  });
  EXPECT_TRUE(same(changed, load({data, {3}})));
}

}  // namespace
}  // namespace tegula
