#pragma once

#include <exception>
#include <memory>
#include <string>

#include "support/text.h"

namespace tegula {

/// A line of the user's program. Default-constructed: unknown.
struct SourceLocation {
  std::shared_ptr<const std::string> file;
  int line = 0;

  explicit operator bool() const { return file != nullptr; }
  /// "path/kernel.py:12".
  std::string full() const;
  /// "kernel.py:12".
  std::string brief() const;
};

/// The user's mistake. Says where, in the user's names, what was found, and if possible a way out.
class Error : public std::exception {
 public:
  template <class... Arguments>
  Error(const SourceLocation& where, fmt::format_string<const Arguments&...> pattern, const Arguments&... arguments)
      : message_((where ? where.full() + ": " : "") + text(pattern, arguments...)) {}

  Error hint(std::string_view advice) const { return Error(*this).append(advice); }
  const char* what() const noexcept override { return message_.c_str(); }

 protected:
  Error& append(std::string_view advice);

 private:
  std::string message_;
};

/// A feature or resource that the target, the device or the machine lacks.
class UnsupportedError : public Error {
 public:
  using Error::Error;
  UnsupportedError hint(std::string_view advice) const {
    UnsupportedError copy = *this;
    copy.append(advice);
    return copy;
  }
};

/// Reports a fault in Tegula itself, as an Error.
[[noreturn]] void internal_error(std::string_view what, const SourceLocation& where = {});

}  // namespace tegula
