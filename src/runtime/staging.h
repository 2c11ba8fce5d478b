// Which of the host's bytes travel to a device and back for one call.
#pragma once

#include <functional>
#include <span>

#include "runtime/argument.h"
#include "support/artifact.h"

namespace tegula {

/// A copy on the device has the same address as its original, modulo this, so the same variant of a kernel suits it.
/// Keeping more of the offset would start its rows inside a cache line.
constexpr uint64_t kStagingAlignment = Artifact::kAssumedAlignment;

inline void* host_pointer(uint64_t address) {
  return reinterpret_cast<void*>(address);
}  // NOLINT(performance-no-int-to-ptr)

/// Points each tensor's word at the copy that `upload` makes and returns. Tensors that overlap still do.
void stage_in(std::span<const Argument> arguments, std::span<uint64_t> words,
              const std::function<uint64_t(const ByteRange&)>& upload);
/// Calls `download(range, copy)` on what the kernel may have written: its outputs, and what it has pointers to.
void stage_out(const Artifact& artifact, std::span<const Argument> arguments, std::span<const uint64_t> words,
               const std::function<void(const ByteRange&, uint64_t)>& download);

}  // namespace tegula
