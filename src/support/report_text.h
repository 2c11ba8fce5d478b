#pragma once

#include "support/report.h"

namespace tegula {

/// A line of the report, and the whole of it, as text to read.
std::string to_string(const Report::Entry& entry);
std::string to_string(const Report::Resources& launch);
std::string to_string(const Report& report);

}  // namespace tegula
