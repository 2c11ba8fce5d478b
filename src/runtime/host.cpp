#include "runtime/host.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

#include "runtime/cuda/flags.h"
#include "runtime/host_compiler.h"
#include "runtime/thread_pool.h"
#include "support/error.h"

namespace tegula {
namespace {

constexpr int64_t kAlignment = Artifact::kWorkspaceAlignment;

#if defined(__x86_64__)
constexpr const char* kThisProcessor = "-march=native";
#else
constexpr const char* kThisProcessor = "-mcpu=native";
#endif

/// Uninitialised memory.
class HostMemory {
 public:
  HostMemory() = default;
  HostMemory(int64_t bytes, std::string_view purpose)
      : bytes_(bytes), data_(std::aligned_alloc(kAlignment, round_up(bytes + 1, kAlignment))) {
    if (!data_) throw UnsupportedError({}, "out of memory: `{}` needs {} bytes", purpose, bytes);
  }

  int64_t bytes() const { return bytes_; }
  void* data() const { return data_.get(); }

 private:
  struct Free {
    void operator()(void* data) const { std::free(data); }
  };
  int64_t bytes_ = 0;
  std::unique_ptr<void, Free> data_;
};

class TaskModule final : public Module {
 public:
  TaskModule(const Artifact& artifact, std::string_view library)
      : name_(artifact.name), launches_(artifact.launches), library_(open_shared_library(library)) {
    for (const Artifact::Launch& launch : launches_) entries_.push_back(library_.get<Entry>(launch.entry));
  }

  void run(const Call& call) override {
    for (size_t index = 0; index < launches_.size(); ++index) {
      const int64_t bytes = launches_[index].shared_bytes;
      parallel_for(launches_[index].blocks.evaluate(call.symbols), [&](int64_t first, int64_t last) {
        thread_local HostMemory scratch;
        if (scratch.bytes() < bytes) scratch = HostMemory(bytes, name_);
        if (const char* failure = entries_[index](call.words.data(), first, last, scratch.data())) {
          throw Error({}, "{}(): {}", name_, failure);
        }
      });
    }
  }

 private:
  using Entry = const char* (*)(const uint64_t* words, int64_t first, int64_t last, void* scratch);

  std::string name_;
  std::vector<Artifact::Launch> launches_;
  SharedLibrary library_;
  std::vector<Entry> entries_;
};

}  // namespace

std::vector<std::string> task_flags(const std::vector<std::string>& extra) {
  std::vector<std::string> flags{
      "-O3", kThisProcessor, "-fwrapv", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"};
  std::ranges::copy(cuda::flags_for_host(extra), std::back_inserter(flags));
  return flags;
}

std::string compile_tasks(const Artifact& artifact, const std::vector<std::string>& flags) {
  return compile_shared_library(artifact.source, task_flags(flags));
}

std::unique_ptr<Module> load_tasks(const Artifact& artifact, std::string_view library) {
  return std::make_unique<TaskModule>(artifact, library);
}

void run_on_host(Module& module, const Artifact& artifact, Binding binding) {
  std::vector<HostMemory> workspaces;
  for (const Artifact::Parameter& workspace : artifact.workspaces) {
    workspaces.emplace_back(tensor_for(workspace, binding.symbols).span().last, workspace.name);
    binding.words.push_back(reinterpret_cast<uint64_t>(workspaces.back().data()));
  }
  module.run({.words = binding.words, .symbols = binding.symbols});
  std::fflush(stdout);  // What the kernel printed comes before what its caller prints next.
}

}  // namespace tegula
