#include "support/error.h"

namespace tegula {

std::string SourceLocation::full() const { return file ? text("{}:{}", *file, line) : "<unknown>"; }

std::string SourceLocation::brief() const {
  const std::string whole = full();
  return whole.substr(whole.find_last_of('/') + 1);
}

Error& Error::append(std::string_view advice) {
  message_ += text("\n  hint: {}", advice);
  return *this;
}

void internal_error(std::string_view what, const SourceLocation& where) {
  throw Error(where, "internal error: {}", what).hint("this is a fault in Tegula; please report it with the kernel");
}

}  // namespace tegula
