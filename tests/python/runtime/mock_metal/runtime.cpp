// Stands in for the Objective-C runtime and Metal's one function. It hands every message to system.py.
#include <cstdint>
#include <cstring>

struct Triple {
  uint64_t values[3];
};

extern "C" {

uint64_t (*mock_receive)(uint64_t receiver, const char* message, const uint64_t* arguments);

const char* sel_registerName(const char* name) { return name; }

uint64_t objc_getClass(const char* name) { return mock_receive(0, name, nullptr); }

uint64_t MTLCreateSystemDefaultDevice() { return mock_receive(0, "default device", nullptr); }

// Structures of three words go on the stack on x86-64, and by address on Arm.
#ifdef __x86_64__
uint64_t objc_msgSend(uint64_t receiver, const char* message, uint64_t a, uint64_t b, uint64_t c, Triple first,
                      Triple second) {
  if (std::strstr(message, "dispatch") != nullptr || std::strstr(message, "AtLeastVersion") != nullptr) {
    a = reinterpret_cast<uint64_t>(&first);
    b = reinterpret_cast<uint64_t>(&second);
  }
#else
uint64_t objc_msgSend(uint64_t receiver, const char* message, uint64_t a, uint64_t b, uint64_t c) {
#endif
  const uint64_t arguments[] = {a, b, c};
  return mock_receive(receiver, message, arguments);
}
}
