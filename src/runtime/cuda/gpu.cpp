#include "runtime/cuda/gpu.h"

#include <deque>

#include "runtime/cuda/card.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/timer.h"

namespace tegula::cuda {
namespace {

class CardAsGpu final : public Gpu {
 public:
  explicit CardAsGpu(Card& card) : card_(card) {
    constexpr int kHopper = 90;
    device = {Device::Kind::Cuda, card.index};
    architecture = text("sm_{}{}", card.capability, card.capability >= kHopper ? "a" : "");
    generation = card.capability;
    processors = card.processors;
    shared_bytes = card.shared_bytes;
  }

  std::string name() const override { return card_.name(); }
  std::string compiler() const override { return nvrtc_identity(card_.cuda_version); }
  std::string compile(const Artifact& artifact, const std::string& wanted, const std::vector<std::string>& flags,
                      Report& report) const override {
    return compile_cubin(artifact, wanted, flags, report, card_.cuda_version);
  }
  std::unique_ptr<Module> load(const Artifact& artifact, std::string binary) const override {
    return load_cubin(artifact, std::move(binary));
  }
  std::unique_ptr<DeviceBlock> allocate(size_t bytes, const void* source) const override {
    return make_block(card_, bytes, source);
  }
  void run(Module& module, const Artifact& artifact, Binding binding, std::span<const Argument> arguments, void* stream,
           const Allocator& allocator) const override {
    run_on_gpu(module, artifact, std::move(binding), arguments, card_, stream, allocator);
  }
  void wait(void* stream, std::string_view kernel) const override { card_.wait(stream, kernel); }
  std::vector<double> time(void* stream, int count, const std::function<void()>& work) const override {
    return time_runs(card_, stream, count, work);
  }

 private:
  Card& card_;
};

}  // namespace

const Gpu& gpu(std::optional<int> index) {
  const Card& card = index ? Card::get(*index) : Card::current();
  static const auto* const all = [] {
    auto* gpus = new std::deque<CardAsGpu>;
    for (int each = 0; each < Card::count(); ++each) gpus->emplace_back(Card::get(each));
    return gpus;
  }();
  return (*all)[card.index];
}

int gpu_count() { return Card::count(); }

std::string driver_trouble() { return Card::trouble(); }

int newest_version() { return Card::count() > 0 ? Card::get(0).cuda_version : INT_MAX; }

}  // namespace tegula::cuda
