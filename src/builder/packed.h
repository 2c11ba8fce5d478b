// Elements of the 4-bit types, reached through views of whole bytes so that no pass meets them.
#pragma once

#include "analysis/facts.h"

namespace tegula::builder {

/// The element's value, in its type's carrier.
Expr read_packed(const Element& element);
/// Sets the element and leaves the other half of its byte alone, even while another thread sets that.
Stmt write_packed(const Element& element, const Expr& value, const Facts& facts, const SourceLocation& where);

}  // namespace tegula::builder
