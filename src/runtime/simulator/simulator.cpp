// Compiles a GPU's own text under another prelude, and runs each thread as a fiber. The model:
//
// - cp.async, bulk copies and wgmma take effect only at the wait that covers them. A wgmma retires for its whole
//   warpgroup at once.
// - Bulk copies follow the hardware's rules: what the driver refuses to encode, alignment, zeros outside the tensor,
//   and stores that clip a row only at a multiple of 16 bytes.
// - Buffers that reuse the same shared memory are checked against each other.
// - A warpgroup that asks for more registers waits until others have given them up.
// - A persistent kernel gets three blocks, so that each takes several tiles.
// - All blocks of a cluster, or of a kernel with a grid barrier, run together. Other blocks run one after another; if
//   one keeps polling memory, the next is started beside it.
// - A thread's arrays of elements wider than a byte start as all ones, which is NaN in a float.
// - An MSL kernel is called as its attributes say.
#include "runtime/simulator/simulator.h"

#include <algorithm>
#include <bit>

#include "runtime/host_compiler.h"
#include "runtime/metal/assertions.h"
#include "runtime/simulator/checked_text.h"
#include "runtime/simulator/metal_text.h"
#include "runtime/simulator/services.h"
#include "runtime/thread_pool.h"
#include "support/cuda_text.h"
#include "support/integers.h"

namespace tegula {
namespace simulator {
namespace {

constexpr std::string_view kPrelude[] = {
#include "prelude/cpp_types.h.inc"
    ""
#include "prelude/scalar.h.inc"
    ""
#include "prelude/cpp_scalar.h.inc"
    ,
#include "prelude/host.h.inc"
    ,
#include "prelude/cuda_common.h.inc"
    ,
#include "runtime/simulator/prelude/interface.h.inc"
    ,
#include "runtime/simulator/prelude/memory.h.inc"
};
constexpr std::string_view kCudaInstructions =
#include "runtime/simulator/prelude/instructions.h.inc"
    ;
constexpr std::string_view kTensorInstructions =
#include "runtime/simulator/prelude/tensor_memory.h.inc"
    ;
constexpr std::string_view kHipInstructions =
#include "runtime/simulator/prelude/waves.h.inc"
    ;

// A checked kernel spends its time in the prelude's functions and in the simulator, and is seldom run for long. So
// those functions alone are optimised, each once, and the text after TG_KERNELS only calls them.
constexpr std::string_view kQuickToCompile = R"x(#define TG_FUNCTION inline __attribute__((flatten))
#ifdef __clang__
#define TG_KERNELS _Pragma("clang optimize off")
#else
#define TG_KERNELS _Pragma("GCC optimize 0")
#endif
)x";
constexpr std::string_view kQuickToRun = R"x(#define TG_FUNCTION inline __attribute__((always_inline))
#define TG_KERNELS
)x";

constexpr int64_t kMostResidentThreads = 1 << 18;
/// For a thread's scalars and the simulator's own calls.
constexpr size_t kSpareStackBytes = 256 << 10;
/// Unoptimised, each temporary of a kernel has a place of its own on the stack.
constexpr size_t kStackBytesForEachCharacter = 8;
constexpr size_t kLargestPage = 64 << 10;

/// A persistent launch gets so few blocks that each has several tiles. Their number divides no stride of the user's
/// grid, so neighbours along every axis go to different blocks, and a race between them shows.
int64_t persistent_blocks(int64_t tiles) {
  int64_t blocks = 3;
  while (tiles % blocks == 0) blocks += 2;
  return std::min(blocks, tiles);
}

int position(Position which) {
  const Thread& thread = running();
  if (which == Position::Blocks) return machine_of(thread).grid.blocks;
  return which == Position::Thread ? thread.index : thread.block->index;
}

void fail_assertion(const char* message, const char* file, int line) {
  const SourceLocation where{line != 0 ? std::make_shared<const std::string>(file) : nullptr, line};
  throw Error(where, "assertion failed{}{} ({})", *message != 0 ? ": " : "", message, describe(running()));
}

constexpr Host kHost{
    .position = position,
    .reject = reject,
    .access = access,
    .after_atomic = after_atomic,
    .shared_memory = shared_memory,
    .fail_assertion = fail_assertion,
    .shuffle = shuffle,
    .elect = elect,
    .meet_warp = meet_warp,
    .sync_warp = sync_warp,
    .sync_team = sync_team,
    .sync_grid = sync_grid,
    .set_registers = set_registers,
    .init_barrier = init_barrier,
    .arrive = arrive,
    .await_phase = await_phase,
    .commit = commit,
    .wait = wait,
    .fence_async_proxy = [] { running().observer.fence_proxy(); },
    .copy_async = copy_async,
    .move_matrices = move_matrices,
    .bulk_load = bulk_load,
    .bulk_store = bulk_store,
    .mma = mma,
    .wgmma = wgmma,
    .lend = lend,
    .sparse_mma = sparse_mma,
    .sparse_wgmma = sparse_wgmma,
    .arrive_after_loads = arrive_after_loads,
    .arrive_in_cluster = arrive_in_cluster,
    .wait_for_cluster = wait_for_cluster,
    .arrive_at = arrive_at,
    .send = send,
    .multicast = multicast,
    .sync_wave = sync_wave,
    .reach_barrier = reach_barrier,
    .wave_product = wave_product,
    .allocate_tensor = allocate_tensor,
    .free_tensor = free_tensor,
    .move_tensor = move_tensor,
    .order_tensor = order_tensor,
    .tensor_product = tensor_product,
    .arrive_after_products = arrive_after_products,
    .spread_scales = spread_scales,
    .load_for_pair = load_for_pair,
    .bulk_add = bulk_add,
};

std::string kernels_of(const Artifact& artifact, bool checked) {
  if (is_metal(artifact)) return metal_listing(artifact);
  const size_t marker = artifact.source.find(kKernelsMarker);
  if (marker == std::string::npos) internal_error("the simulator was given text that the CUDA emitter did not write");
  const std::string kernels = artifact.source.substr(marker + kKernelsMarker.size());
  return checked ? with_checked_writes(kernels, /*everywhere=*/false) : kernels;
}

std::string host_program(const Artifact& artifact, bool checked) {
  std::string source = text("#define TG_CHECKED {}\n", checked ? 1 : 0);
  source += checked ? kQuickToCompile : kQuickToRun;
  for (const std::string_view part : kPrelude) source += part;
  if (is_metal(artifact)) return metal_program(artifact, source);
  source += kCudaInstructions;
  if (artifact.source.find("tg::allocate_tensor<") != std::string::npos) source += kTensorInstructions;
  if (constexpr std::string_view kHip = "hip:gfx"; artifact.target.starts_with(kHip)) {
    source += text("#define TG_GFX {}\n{}", std::stoi(artifact.target.substr(kHip.size())), kHipInstructions);
  }
  source += text("TG_KERNELS\n#line 1 \"kernels\"\n{}\n", kernels_of(artifact, checked));
  for (size_t index = 0; index < artifact.launches.size(); index++) {
    source += text("extern \"C\" void tegula_launch{}(const tg::Span* arguments) {{ tg::enter({}, arguments); }}\n",
                   index, artifact.launches[index].entry);
  }
  return source;
}

std::string compile(const Artifact& artifact, bool checked) {
  const std::string source = host_program(artifact, checked);
  return compile_shared_library(source, {checked ? "-Og" : "-O2", "-w", "-fno-strict-aliasing", "-fno-math-errno",
                                         "-ffp-contract=off", "-fno-semantic-interposition"});
}

/// From the first element to the end of the last.
int64_t extent_in_bytes(const Artifact::Parameter& tensor, std::span<const int64_t> symbols) {
  int64_t last = 0;
  for (size_t axis = 0; axis < tensor.shape.size(); axis++) {
    const int64_t extent = tensor.shape[axis].evaluate(symbols);
    if (extent <= 0) return 0;
    last += (extent - 1) * tensor.strides[axis].evaluate(symbols);
  }
  return tensor.type == DType::Bool ? last + 1 : ceil_divide((last + 1) * bits_of(tensor.type), 8);
}

GlobalMemory::Tensor tensor_of(const Artifact::Parameter& parameter, std::span<const int64_t> symbols) {
  GlobalMemory::Tensor tensor{.element_bits = parameter.type == DType::Bool ? 8 : bits_of(parameter.type)};
  for (const Formula& extent : parameter.shape) tensor.shape.push_back(extent.evaluate(symbols));
  for (const Formula& stride : parameter.strides) tensor.strides.push_back(stride.evaluate(symbols));
  return tensor;
}

class SimulatedModule : public Module {
 public:
  SimulatedModule(const Artifact& artifact, bool checked, std::string_view library, std::vector<size_t> unwritten)
      : artifact_(artifact),
        checked_(checked),
        unwritten_(std::move(unwritten)),
        listing_(kernels_of(artifact, checked), artifact),
        library_(open_shared_library(library)) {
    library_.get<void (*)(const Host*)>("tegula_connect")(&kHost);
  }

  void run(const Call& call) override {
    std::vector<Span> arguments;
    for (const uint64_t word : call.words) arguments.push_back({std::bit_cast<char*>(word)});
    GlobalMemory global;
    std::vector<Span*> bound;
    std::vector<Span> changed;
    const auto bind = [&](const Artifact::Parameter& tensor, Span& argument, bool starts_unwritten) {
      argument.bytes = tensor.is_tensor ? extent_in_bytes(tensor, call.symbols) : 0;
      argument.origin = -1 - static_cast<int>(bound.size());
      bound.push_back(&argument);
      global.tensors.emplace_back(tensor_of(tensor, call.symbols)).starts_unwritten = starts_unwritten;
      if (tensor.written || starts_unwritten) changed.push_back(argument);
    };
    auto argument = arguments.begin();
    for (const auto& parameter : artifact_.parameters) {
      bind(parameter, *argument++, std::ranges::count(unwritten_, bound.size()) != 0);
    }
    argument = arguments.end() - std::ssize(artifact_.workspaces);
    for (const auto& workspace : artifact_.workspaces) bind(workspace, *argument++, true);

    std::vector<Span> tensors;
    for (Span* tensor : bound) {
      const auto overlaps = [&](const Span& other) {
        return other.base < tensor->base + tensor->bytes && tensor->base < other.base + other.bytes;
      };
      if (std::ranges::none_of(changed, overlaps)) tensor->space = Space::Unwatched;
      tensors.push_back(*tensor);
    }
    for (size_t index = 0; index < artifact_.launches.size(); index++) {
      global.history.settle();
      launch(index, arguments, tensors, global, call.symbols);
    }
  }

 private:
  void launch(size_t index, std::vector<Span> arguments, const std::vector<Span>& tensors, GlobalMemory& global,
              std::span<const int64_t> symbols) const {
    const Artifact::Launch& plan = artifact_.launches[index];
    int64_t blocks = plan.blocks.evaluate(symbols);
    if (blocks <= 0) return;
    const int64_t cluster = std::max(plan.cluster_blocks, 1);
    if (plan.persistent) blocks = persistent_blocks(blocks / cluster) * cluster;
    if (plan.cooperative && blocks * plan.threads > kMostResidentThreads) {
      throw UnsupportedError({}, "`{}` launches {} blocks of {} threads, more than can run at once", artifact_.name,
                             blocks, plan.threads);
    }

    std::vector<TensorMap> maps;
    for (const auto& map : plan.tensor_maps) maps.push_back(encode(map, tensors.at(map.tensor), symbols, listing_));
    for (TensorMap& map : maps) arguments.push_back({reinterpret_cast<char*>(&map)});

    const size_t stack_bytes =
        kSpareStackBytes + listing_.local_bytes() + kStackBytesForEachCharacter * artifact_.source.size();
    Grid grid{
        .launch = plan,
        .listing = listing_,
        .global = global,
        .entry = library_.get<void (*)(const Span*)>(text("tegula_launch{}", index)),
        .arguments = arguments.data(),
        .blocks = static_cast<int>(blocks),
        .checked = checked_,
        .stack_bytes = static_cast<size_t>(round_up(stack_bytes, kLargestPage)),
    };
    if (checked_ || plan.cooperative) return Machine(grid).run();
    parallel_for(std::min<int64_t>(worker_count(), blocks), [&](int64_t, int64_t) { Machine(grid).run(); });
  }

  Artifact artifact_;
  bool checked_;
  std::vector<size_t> unwritten_;
  Listing listing_;
  SharedLibrary library_;
};

}  // namespace
}  // namespace simulator

std::unique_ptr<Module> load_simulated(const Artifact& artifact, bool check_faults) {
  return load_simulated(artifact, check_faults, compile_simulated(artifact, check_faults));
}

std::string compile_simulated(const Artifact& artifact, bool check_faults) {
  return simulator::compile(artifact, check_faults);
}

std::unique_ptr<Module> load_simulated(const Artifact& artifact, bool check_faults, std::string_view library,
                                       const std::vector<size_t>& unwritten) {
  auto module = std::make_unique<simulator::SimulatedModule>(artifact, check_faults, library, unwritten);
  if (!simulator::is_metal(artifact)) return module;
  return metal::with_assertions(artifact, std::move(module));
}

}  // namespace tegula
