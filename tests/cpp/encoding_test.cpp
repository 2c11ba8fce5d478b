#include "driver/encoding.h"

#include <gtest/gtest.h>

#include <array>
#include <optional>
#include <vector>

#include "support/artifact.h"
#include "support/report.h"

namespace tegula {
namespace {

struct Inner {
  std::optional<std::string> label;
  std::array<int, 2> pair{};
  bool operator==(const Inner&) const = default;
};

struct Outer {
  bool flag = false;
  double real = 0;
  Inner inner;
  std::vector<Inner> others;
  bool operator==(const Outer&) const = default;
};

const Outer kSample{true, 0.5, {"a", {1, 2}}, {{std::nullopt, {3, 4}}, {std::string("b\0c", 3), {5, 6}}}};

TEST(Encoding, AnyPlainStructComesBack) {
  const std::string bytes = encoded(kSample);
  Decoder decoder(bytes);
  EXPECT_EQ(decoder.next<Outer>(), kSample);
  EXPECT_TRUE(decoder.finished());
}

TEST(Encoding, ArtifactsAndReportsComeBack) {
  Artifact artifact{.name = "gemm"};
  artifact.launches.push_back(
      {.entry = "main", .blocks = {{{Formula::Op::Constant, 7}}}, .tensor_maps = {{.box = {8}}}});
  const Report report{.gemms = {{{std::make_shared<const std::string>("a.py"), 3}, "c += a @ b"}}};
  const std::string bytes = encoded(artifact, report);
  Decoder decoder(bytes);
  const auto launch = decoder.next<Artifact>().launches.at(0);
  EXPECT_EQ(launch.blocks.evaluate({}), 7);
  EXPECT_EQ(launch.tensor_maps.at(0).box.at(0), 8);
  EXPECT_EQ(decoder.next<Report>().gemms.at(0).where.full(), "a.py:3");
}

TEST(Encoding, BoundariesBetweenValuesCount) {
  EXPECT_NE(encoded("ab", "c"), encoded("a", "bc"));
  EXPECT_NE(encoded(0.0), encoded(-0.0));
}

TEST(Encoding, BytesCutShortOrWithHugeCountsAreRefused) {
  const std::string bytes = encoded(kSample);
  for (size_t length = 0; length < bytes.size(); ++length) {
    Decoder decoder(std::string_view(bytes).substr(0, length));
    decoder.next<Outer>();
    EXPECT_FALSE(decoder.finished());
  }
  const std::string huge = encoded(SIZE_MAX);
  Decoder decoder(huge);
  EXPECT_TRUE(decoder.next<std::vector<Inner>>().empty());
  EXPECT_FALSE(decoder.finished());
}

}  // namespace
}  // namespace tegula
