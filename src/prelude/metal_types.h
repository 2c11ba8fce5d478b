#include <metal_stdlib>
#if __METAL_VERSION__ >= 320
#pragma METAL fp math_mode(safe)
#endif
#define TG_FUNCTION inline __attribute__((always_inline))

namespace tg {

typedef long i64;
typedef unsigned long u64;
// What one vector access moves.
typedef uint4 __attribute__((may_alias)) bytes16;
typedef uint2 __attribute__((may_alias)) bytes8;
typedef unsigned __attribute__((may_alias)) bytes4;
typedef unsigned short __attribute__((may_alias)) bytes2;

}  // namespace tg
