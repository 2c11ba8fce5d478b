// Messages to Objective-C objects from plain C++, through the runtime library.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "runtime/shared_library.h"

namespace tegula::metal {

using Object = void*;
/// An object that is released with its last copy.
using Owned = std::shared_ptr<void>;

/// MTLSize, and NSOperatingSystemVersion.
struct Triple {
  uint64_t first, second, third;
};

class ObjectiveC {
 public:
  explicit ObjectiveC(const SharedLibrary& library)
      : library_(library),
        send_(library.get<void (*)()>("objc_msgSend")),
        class_named(library.get<Object (*)(const char*)>("objc_getClass")),
        selector(library.get<void* (*)(const char*)>("sel_registerName")) {}

  /// The arguments must have the method's exact types, since they make the prototype of the call.
  template <class Result = Object, class... Arguments>
  Result send(Object receiver, const char* message, Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Object, void*, Arguments...)>(send_)(receiver, selector(message), arguments...);
  }
  /// Takes over the result of a method whose name starts with `new`.
  Owned own(Object object) const {
    return object == nullptr ? Owned() : Owned(object, [this](Object owned) { send<void>(owned, "release"); });
  }
  /// What other methods return lasts until the newest pool ends.
  Owned pool() const { return own(send(class_named("NSAutoreleasePool"), "new")); }
  Object string(const std::string& content) const {
    return send(class_named("NSString"), "stringWithUTF8String:", content.c_str());
  }
  /// The text of an NSString, which may be null.
  std::string text_of(Object string) const { return string == nullptr ? "" : send<const char*>(string, "UTF8String"); }

 private:
  SharedLibrary library_;
  void (*send_)();

 public:
  Object (*const class_named)(const char*);
  void* (*const selector)(const char*);
};

}  // namespace tegula::metal
