#include "analysis/liveness.h"

#include <gtest/gtest.h>

namespace tegula {
namespace {

TEST(Liveness, AnswersForEveryPlaceOfAStatement) {
  const Buffer tile = make_buffer("tile", DType::Int32, Scope::Shared, {8});
  const Buffer result = make_buffer("result", DType::Int32, Scope::Global, {8});
  const auto fill = [&] { return Stmt(Fill{Region::whole(tile), 1}, {}); };
  const Stmt read(Store{{result, {0}}, load({tile, {0}})}, {});
  const Stmt point = fill();
  EXPECT_FALSE(Liveness(block({point, fill(), read})).is_live_after(point, tile));
  EXPECT_TRUE(Liveness(block({point, point, read})).is_live_after(point, tile));
}

}  // namespace
}  // namespace tegula
