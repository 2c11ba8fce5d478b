// What foreign source can count on: Metal's library, and TileLang's names for element types.
using namespace metal;
typedef half half_t;
#ifdef __HAVE_BFLOAT__
typedef bfloat bfloat16_t;
#endif
typedef unsigned char fp8_e4_t, fp8_e5_t, fp8_e8_t;
