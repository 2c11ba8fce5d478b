// How a SPIR-V kernel and its runtime talk.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace tegula {

/// The push constants of a dispatch. They fill the 128 bytes that every device offers.
struct PushConstants {
  static constexpr size_t kWords = 14;

  uint32_t first_block = 0;  ///< A grid longer than the device's limit takes several dispatches.
  uint32_t blocks = 0;       ///< Of the whole grid.
  uint64_t log = 0;          ///< The address of a MessageLog.
  /// The entry point's arguments. If they are more than fit, the first word is their address.
  std::array<uint64_t, kWords> words{};
};

/// Where a kernel leaves its Artifact::Messages.
struct MessageLog {
  static constexpr uint32_t kWords = 1 << 17;

  uint32_t used;     ///< Words asked for, which may be more than there are.
  uint32_t failure;  ///< One more than the index of a message that fails the call; 0 if there is none.
  /// Each record is a message's index, then its values: integers widened, floats as the bits of a Float32 or Float64.
  std::array<uint64_t, kWords> words;
};

}  // namespace tegula
