#pragma once

#include <string>
#include <string_view>

namespace tegula::simulator {

/// Respells kernel text, line for line, so that the stand-ins for buffers see every write and every variable:
///
///   float sum;        =>   alignas(16) tg::Local<float, 1> sum;
///   sum = A[i];       =>   *(sum + (0)) = A[i];
///
/// `everywhere` has the writes outside the kernels respelt too.
std::string with_checked_writes(std::string_view listing, bool everywhere);

}  // namespace tegula::simulator
