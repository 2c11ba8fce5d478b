// Launches a cubin, with its tensor maps and the attributes of its launches.
#include <algorithm>

#include "runtime/cuda/card.h"
#include "runtime/staging.h"
#include "runtime/streams/stream_module.h"
#include "support/error.h"

namespace tegula::cuda {
namespace {

constexpr size_t kMostMapAxes = 5;

MapElement map_element(int bytes) {
  switch (bytes) {
    case 1: return MapElement::Bytes1;
    case 2: return MapElement::Bytes2;
    case 4: return MapElement::Bytes4;
    case 8: return MapElement::Bytes8;
    default: internal_error(text("a tensor map has elements of {} bytes", bytes));
  }
}

MapSwizzle map_swizzle(int bytes) {
  switch (bytes) {
    case 0: return MapSwizzle::None;
    case 32: return MapSwizzle::Bytes32;
    case 64: return MapSwizzle::Bytes64;
    case 128: return MapSwizzle::Bytes128;
    default: internal_error(text("a tensor map has a swizzle of {} bytes", bytes));
  }
}

class CubinModule final : public streams::StreamModule {
 public:
  CubinModule(const Artifact& artifact, std::string cubin)
      : StreamModule(artifact, std::move(cubin), Driver::get().gpus().size()),
        parameter_count_(artifact.parameters.size()),
        size_count_(std::ranges::count_if(artifact.symbols, [](const auto& symbol) { return symbol.parameter < 0; })) {}

 private:
  const Card& gpu_at(int index) const override { return Driver::get().at(index); }

  void prepare(const Artifact::Launch& launch, Handle function, int device) const override {
    const Card& gpu = gpu_at(device);
    gpu.check(gpu.cuda.set_function_attribute(function, FunctionAttribute::DynamicSharedBytes,
                                              static_cast<int>(launch.shared_bytes)),
              name_, text("asking for {} bytes of shared memory", launch.shared_bytes));
    if (launch.cluster_blocks > 0) {
      gpu.check(gpu.cuda.set_function_attribute(function, FunctionAttribute::AllowsLargeClusters, 1), name_,
                "allowing clusters of more than 8 blocks");
    }
  }

  Result start(const Artifact::Launch& launch, Handle function, unsigned blocks, std::span<void*> arguments,
               const Call& call) const override {
    const Card& gpu = gpu_at(call.device);
    std::vector<EncodedTensorMap> maps(launch.tensor_maps.size());
    for (size_t index = 0; index < maps.size(); ++index) {
      encode(gpu, launch.tensor_maps[index], call, maps[index]);
      arguments[call.words.size() + index] = &maps[index];
    }
    using Kind = LaunchAttribute::Kind;
    std::array<LaunchAttribute, 2> attributes{};
    unsigned count = 0;
    // Blocks that must all be resident cannot start beside another launch's.
    if (launch.cooperative || (launch.starts_early && gpu.starts_early))
      attributes[count++] = {launch.cooperative ? Kind::Cooperative : Kind::StartsEarly, {1}};
    if (const unsigned cluster = launch.cluster_blocks; cluster > 0)
      attributes[count++] = {Kind::ClusterShape, {cluster, 1, 1}};
    const LaunchConfig config{.grid = {blocks, 1, 1},
                              .block = {static_cast<unsigned>(launch.threads), 1, 1},
                              .shared_bytes = static_cast<unsigned>(launch.shared_bytes),
                              .stream = call.stream,
                              .attributes = attributes.data(),
                              .attribute_count = count};
    return gpu.cuda.launch(&config, function, arguments.data(), nullptr);
  }

  /// The driver lists axes innermost first, and leaves out the stride of that one.
  void encode(const Card& gpu, const Artifact::TensorMap& map, const Call& call, EncodedTensorMap& encoded) const {
    const size_t rank = map.shape.size();
    if (rank > kMostMapAxes) internal_error(text("a tensor map has {} axes", rank));
    std::array<uint64_t, kMostMapAxes> extents{};
    std::array<uint64_t, kMostMapAxes> strides{};
    std::array<uint32_t, kMostMapAxes> box{};
    constexpr std::array<uint32_t, kMostMapAxes> kSteps{1, 1, 1, 1, 1};
    for (size_t place = 0; place < rank; ++place) {
      const size_t axis = rank - 1 - place;
      extents[place] = map.shape[axis].evaluate(call.symbols);
      box[place] = map.box[axis];
      if (place > 0) strides[place - 1] = map.strides[axis].evaluate(call.symbols) * map.element_bytes;
    }
    const uint64_t address = call.words[map.tensor + (map.tensor < parameter_count_ ? 0 : size_count_)];
    const MapElement element = map.of_floats ? MapElement::Float32 : map_element(map.element_bytes);
    gpu.check(gpu.cuda.encode_tensor_map(&encoded, element, rank, host_pointer(address), extents.data(), strides.data(),
                                         box.data(), kSteps.data(), MapInterleave::None, map_swizzle(map.swizzle_bytes),
                                         MapPromotion::Bytes128, MapFill::Zero),
              name_, "encoding a tensor map");
  }

  size_t parameter_count_;
  size_t size_count_;
};

}  // namespace

std::unique_ptr<Module> Card::load(const Artifact& artifact, std::string binary) const {
  return std::make_unique<CubinModule>(artifact, std::move(binary));
}

}  // namespace tegula::cuda
