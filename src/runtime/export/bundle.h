// The file of an exported kernel. docs/export.md defines the format, which every later release must read.
#pragma once

#include <string>
#include <vector>

#include "runtime/executable.h"
#include "support/report.h"

namespace tegula {

struct Bundle {
  struct Code {
    Artifact artifact;
    std::string binary;  ///< A shared library or a cubin; empty where the artifact is all that the engine needs.
  };
  /// Code for the calls that break no assumption of the aligned code but these, numbered as in `Variant::waived`.
  struct Specialised {
    std::vector<int> waived;
    Code code;
    Report report;
  };
  /// The kernel for one kind of device.
  struct Edition {
    Engine engine = Engine::Tasks;
    std::vector<std::string> needs;  ///< In the words of needs.h.
    Code aligned;
    Code general;
    std::string refusal;  ///< If not empty, why there is no general code.
    Report report;
    Report general_report;
    std::vector<Specialised> variants;
  };

  std::vector<size_t> outputs;
  std::vector<Edition> editions;  ///< Best first.
};

/// Replaces the file in one step, so that a reader never sees a part of it. Links to it and its mode stay.
void write_bundle(const Bundle& bundle, const std::string& path);
/// Whatever the file holds, this gives a bundle whose plans are safe to follow, or throws an Error. It runs no code.
Bundle read_bundle(const std::string& path);

}  // namespace tegula
