#pragma once

#include "passes/layouts/reach.h"

namespace tegula::layouts {

/// A complete assignment for the launch: the cheapest of those tried. Each time that this is not the first one,
/// `choices` gets an entry for the report.
Assignment cheapest(const Launch& launch, const Reach& reach, const Context& context,
                    std::vector<Report::Entry>& choices);

}  // namespace tegula::layouts
