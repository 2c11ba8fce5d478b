#include "runtime/streams/rtc.h"

#include <atomic>
#include <exception>
#include <memory>

#include "support/error.h"
#include "support/interrupt.h"

namespace tegula::streams {
namespace {

using Program = void*;

/// Carries an interrupt's exception round the compiler, whose threads ask `should_cancel` as it works.
struct Interruption {
  std::atomic<bool> happened = false;
  std::exception_ptr reason;

  static int should_cancel(void* payload, void* /*reserved*/) {
    auto& self = *static_cast<Interruption*>(payload);
    try {
      if (!self.happened) allow_interrupt();
    } catch (...) {
      if (!self.happened.exchange(true)) self.reason = std::current_exception();
    }
    return self.happened ? 1 : 0;
  }
};

std::string output_of(Program program, const SharedLibrary& library, const std::string& getter) {
  size_t size = 0;
  if (library.get<int (*)(Program, size_t*)>(getter + "Size")(program, &size) != 0) return "";
  std::string bytes(size, '\0');
  return library.get<int (*)(Program, char*)>(getter)(program, bytes.data()) == 0 ? bytes : "";
}

}  // namespace

std::vector<std::string> run_rtc(const SharedLibrary& library, const RtcRequest& request, const std::string& source,
                                 const std::map<std::string, std::string>& headers, std::string& log) {
  using Create = int (*)(Program*, const char*, const char*, int, const char* const*, const char* const*);
  const std::string& prefix = request.prefix;
  const auto destroy = library.get<int (*)(Program*)>(prefix + "DestroyProgram");
  Program program = nullptr;
  std::vector<const char*> names, texts;
  for (const auto& [name, contents] : headers) {
    names.push_back(name.c_str());
    texts.push_back(contents.c_str());
  }
  if (library.get<Create>(prefix + "CreateProgram")(&program, source.c_str(), request.file_name.c_str(),
                                                    static_cast<int>(names.size()), texts.data(), names.data()) != 0) {
    throw Error({}, "{}CreateProgram failed", prefix);
  }
  const std::unique_ptr<Program, int (*)(Program*)> owner(&program, destroy);

  Interruption interruption;
  using SetCallback = int (*)(Program, int (*)(void*, void*), void*);
  if (const auto set_callback = library.find<SetCallback>(prefix + "SetFlowCallback")) {
    set_callback(program, Interruption::should_cancel, &interruption);
  }

  std::vector<const char*> pointers;
  pointers.reserve(request.options.size());
  for (const std::string& option : request.options) pointers.push_back(option.c_str());
  const int failure = library.get<int (*)(Program, int, const char* const*)>(prefix + "CompileProgram")(
      program, static_cast<int>(pointers.size()), pointers.data());
  if (interruption.happened) std::rethrow_exception(interruption.reason);
  log = output_of(program, library, prefix + "GetProgramLog");
  std::erase(log, '\0');
  std::vector<std::string> results;
  results.reserve(request.getters.size());
  for (const std::string& getter : request.getters)
    results.push_back(failure == 0 ? output_of(program, library, prefix + getter) : "");
  return results;
}

}  // namespace tegula::streams
