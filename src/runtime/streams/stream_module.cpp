#include "runtime/streams/stream_module.h"

#include <algorithm>
#include <array>
#include <utility>

#include "support/error.h"
#include "support/integers.h"

namespace tegula::streams {

StreamModule::StreamModule(const Artifact& artifact, std::string binary, size_t device_count)
    : name_(artifact.name), launches_(artifact.launches), binary_(std::move(binary)), loaded_(device_count) {}

void StreamModule::run(const Call& call) {
  const StreamGpu& gpu = gpu_at(call.device);
  Loaded& loaded = loaded_[call.device];
  std::call_once(loaded.once, [&] { loaded.entries = load(gpu); });
  for (size_t index = 0; index < launches_.size(); ++index) launch(gpu, launches_[index], loaded.entries[index], call);
}

std::vector<StreamModule::Entry> StreamModule::load(const StreamGpu& gpu) const {
  Handle module = gpu.module_of(binary_, name_);
  std::vector<Entry> entries;
  for (const Artifact::Launch& launch : launches_) {
    Entry& entry = entries.emplace_back(Entry{.kernel = &gpu.lasting(name_)});
    gpu.check(gpu.api.function(&entry.function, module, launch.entry.c_str()), name_, "finding the entry point");
    prepare(launch, entry.function, gpu.device.index);
    if (!launch.persistent && !launch.cooperative) continue;
    int count = 0;
    gpu.check(gpu.api.blocks_per_processor(&count, entry.function, launch.threads, launch.shared_bytes), name_,
              "measuring the occupancy");
    if (count <= 0) {
      throw UnsupportedError({}, "{}(): {} cannot hold a block of {} threads and {} bytes of shared memory", name_,
                             to_string(gpu.device), launch.threads, launch.shared_bytes);
    }
    const int cluster = std::max(launch.cluster_blocks, 1);
    entry.resident_blocks = std::max<int64_t>(int64_t{count} * gpu.processors / cluster, 1) * cluster;
  }
  return entries;
}

void StreamModule::launch(const StreamGpu& gpu, const Artifact::Launch& launch, const Entry& entry,
                          const Call& call) const {
  int64_t blocks = launch.blocks.evaluate(call.symbols);
  if (blocks <= 0) return;
  if (launch.persistent) blocks = std::min(blocks, entry.resident_blocks);
  if (launch.cooperative && blocks > entry.resident_blocks) {
    throw UnsupportedError({}, "{}(): its {} blocks wait for each other, but {} runs only {} at once", name_, blocks,
                           to_string(gpu.device), entry.resident_blocks)
        .hint("launch fewer blocks, and loop over the work with T.Persistent");
  }
  // The usual call allocates nothing.
  std::array<void*, 32> few;
  const size_t count = call.words.size() + launch.tensor_maps.size();
  std::vector<void*> many(count > few.size() ? count : 0);
  const std::span<void*> arguments(many.empty() ? few.data() : many.data(), count);
  std::ranges::transform(call.words, arguments.begin(),
                         [](const uint64_t& word) { return const_cast<uint64_t*>(&word); });
  const auto attempt = [&] { return start(launch, entry.function, static_cast<unsigned>(blocks), arguments, call); };
  Result result = attempt();
  // A stream or a context may have only some of the processors. Any number of persistent blocks will do the work.
  while (gpu.failed(result) && result == kCooperativeLaunchTooLarge && launch.persistent && blocks > 1) {
    blocks -= ceil_divide(blocks, 16);
    result = attempt();
  }
  gpu.check(result, name_, "the launch");
  gpu.note_launch(*entry.kernel, call.stream);
}

}  // namespace tegula::streams
