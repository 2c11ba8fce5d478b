#include "runtime/metal/assertions.h"

#include <bit>

#include "support/error.h"

namespace tegula::metal {
namespace {

class AssertingModule final : public Module {
 public:
  AssertingModule(const Artifact& artifact, std::unique_ptr<Module> inner)
      : messages_(artifact.messages), inner_(std::move(inner)) {}

  void run(const Call& call) override {
    uint32_t& failure = *std::bit_cast<uint32_t*>(call.words.back());
    failure = 0;
    inner_->run(call);
    if (failure != 0) throw Error({}, "{}", messages_.at(failure - 1).pieces.front());
  }

 private:
  std::vector<Artifact::Message> messages_;
  std::unique_ptr<Module> inner_;
};

}  // namespace

std::unique_ptr<Module> with_assertions(const Artifact& artifact, std::unique_ptr<Module> module) {
  if (artifact.messages.empty()) return module;
  return std::make_unique<AssertingModule>(artifact, std::move(module));
}

}  // namespace tegula::metal
