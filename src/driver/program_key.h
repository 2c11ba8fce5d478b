#pragma once

#include <string>

#include "ir/program.h"
#include "target/target.h"

namespace tegula {

/// Everything in a program, as bytes. Two traces of one program give the same bytes, in any process, and programs that
/// differ in anything do not. With `locations` false, where each statement was written is left out.
std::string key_of(const Program& program, bool locations = true);

/// Every fact about a target, as bytes.
std::string key_of(const Target& target);

}  // namespace tegula
