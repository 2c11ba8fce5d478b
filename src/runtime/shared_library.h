#pragma once

#include <memory>
#include <string>
#include <vector>

namespace tegula {

/// The folders in which pip may have put vendors' libraries. Set them before anything is compiled.
std::vector<std::string>& package_folders();

/// A library opened with dlopen. It is closed with its last copy.
class SharedLibrary {
 public:
  /// Opens a path, or a name that the system's loader searches for. Test the result; `failure` says what went wrong.
  explicit SharedLibrary(const std::string& name);

  explicit operator bool() const { return handle_ != nullptr; }
  const std::string& failure() const { return failure_; }

  /// The symbol as a `Pointer` to a function or a variable; null if the library lacks it.
  template <class Pointer>
  Pointer find(const std::string& symbol) const {
    return reinterpret_cast<Pointer>(address(symbol));
  }
  /// Like `find`, but throws UnsupportedError if the library lacks it.
  template <class Pointer>
  Pointer get(const std::string& symbol) const {
    return reinterpret_cast<Pointer>(required_address(symbol));
  }
  /// Sets `function` to what `get` gives.
  template <class Pointer>
  void bind(Pointer& function, const std::string& symbol) const {
    function = get<Pointer>(symbol);
  }

 private:
  void* address(const std::string& symbol) const;
  void* required_address(const std::string& symbol) const;

  std::string name_;
  std::shared_ptr<void> handle_;
  std::string failure_;
};

}  // namespace tegula
