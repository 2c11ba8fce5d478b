#pragma once

#include "support/report.h"

namespace tegula {

/// A line of the report, and the whole of it, as text to read.
std::string to_string(const Report::Entry& entry);
std::string to_string(const Report::Resources& launch);
std::string to_string(const Report& report);
/// Which fast paths of the usual code a variant has lost, and why. Empty if it has lost none.
std::string describe_loss(const Report& usual, const Report& variant);

}  // namespace tegula
