// The C library's swapcontext makes a system call at every switch, so the common processors get a switch of their own.
#if defined(__x86_64__) || defined(__aarch64__)
#define TEGULA_OWN_SWITCH 1
#else
#include <ucontext.h>
#endif

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>

#include "runtime/simulator/fiber.h"
#include "support/error.h"

#ifdef __has_feature
#if __has_feature(address_sanitizer)
#define TEGULA_ADDRESS_SANITIZER 1
#endif
#endif
#if defined(__SANITIZE_ADDRESS__) || defined(TEGULA_ADDRESS_SANITIZER)
#include <sanitizer/asan_interface.h>
#endif

namespace tegula::simulator {

// AddressSanitizer must know which stack is in use, and that the frames of a fiber which never returned are gone. All
// fibers share one fake stack, so it must run with detect_stack_use_after_return=0.
#ifdef ASAN_UNPOISON_MEMORY_REGION
static void announce_switch(Context& from, const Context& to) {
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.bytes);
  __sanitizer_finish_switch_fiber(fake_stack, &from.stack, &from.bytes);
}
static void forget_frames(char* stack, size_t bytes) { __asan_unpoison_memory_region(stack, bytes); }
#else
static void announce_switch(Context& /*from*/, const Context& /*to*/) {}
static void forget_frames(char* /*stack*/, size_t /*bytes*/) {}
#endif

#ifdef TEGULA_OWN_SWITCH

/// Pushes the registers that a call preserves, stores the stack pointer in `*from`, and pops those of `to`.
void switch_stacks(void** from, void* to) asm("tegula_switch_stacks");

#ifdef __x86_64__
// Six registers, the address to resume at, and the null return address of a new fiber's entry.
constexpr int kFrameWords = 8;
constexpr int kResumeWord = 6;
asm(R"(
  .text
  .p2align 4
tegula_switch_stacks:
  pushq %rbp
  pushq %rbx
  pushq %r12
  pushq %r13
  pushq %r14
  pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15
  popq %r14
  popq %r13
  popq %r12
  popq %rbx
  popq %rbp
  ret
)");
#else
// x19 to x30, of which the last is the address to resume at, then d8 to d15.
constexpr int kFrameWords = 20;
constexpr int kResumeWord = 11;
asm(R"(
  .text
  .p2align 4
tegula_switch_stacks:
  sub sp, sp, #160
  stp x19, x20, [sp, #0]
  stp x21, x22, [sp, #16]
  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]
  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0]
  ldp x21, x22, [sp, #16]
  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]
  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
)");
#endif

Context make_context(void (*entry)(), char* stack, size_t bytes) {
  uintptr_t* frame = reinterpret_cast<uintptr_t*>(stack + bytes) - kFrameWords;
  std::fill_n(frame, kFrameWords, 0);
  frame[kResumeWord] = reinterpret_cast<uintptr_t>(entry);
  return {frame, stack, bytes};
}

void switch_context(Context& from, Context to) {
  announce_switch(from, to);
  switch_stacks(&from.state, to.state);
}

#else

Context make_context(void (*entry)(), char* stack, size_t bytes) {
  ucontext_t* context = reinterpret_cast<ucontext_t*>(stack + bytes) - 1;
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = bytes - sizeof(ucontext_t);
  context->uc_link = nullptr;
  makecontext(context, entry, 0);
  return {context, stack, bytes};
}

void switch_context(Context& from, Context to) {
  ucontext_t here;
  from.state = &here;
  announce_switch(from, to);
  swapcontext(&here, static_cast<ucontext_t*>(to.state));
}

#endif

Stacks::~Stacks() {
  for (char* slab : slabs_) {
    forget_frames(slab, kStacksInSlab * bytes_);
    munmap(slab, kStacksInSlab * bytes_);
  }
}

char* Stacks::take() {
  if (free_.empty()) {
    void* slab = mmap(nullptr, kStacksInSlab * bytes_, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (slab == MAP_FAILED) {
      throw UnsupportedError({}, "no memory is left for the stacks of {} simulated threads",
                             (slabs_.size() + 1) * kStacksInSlab);
    }
#ifdef MADV_NOHUGEPAGE
    madvise(slab, kStacksInSlab * bytes_, MADV_NOHUGEPAGE);
#endif
    slabs_.push_back(static_cast<char*>(slab));
    for (size_t i = 0; i < kStacksInSlab; i++) free_.push_back(slabs_.back() + i * bytes_);
  }
  char* stack = free_.back();
  free_.pop_back();
  forget_frames(stack, bytes_);
  return stack;
}

}  // namespace tegula::simulator
