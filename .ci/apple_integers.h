// Makes int64_t `long long`, as on macOS, in place of glibc's `long`. Code that takes it for ptrdiff_t, as in a
// std::min of the two, then fails to compile here too.
#pragma once

#define _BITS_STDINT_INTN_H 1
#define _BITS_STDINT_UINTN_H 1
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long long uint64_t;

#include <stdint.h>
#undef __INT64_C
#undef __UINT64_C
#define __INT64_C(value) value##LL
#define __UINT64_C(value) value##ULL
