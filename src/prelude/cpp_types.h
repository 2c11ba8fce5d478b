// What scalar.h needs, in C++ and CUDA.
namespace tg {

typedef long long i64;
typedef unsigned long long u64;
enum class half : unsigned short {};

}  // namespace tg
