#pragma once

#include <string>

#include "ir/program.h"
#include "target/target.h"

namespace tegula {

/// Everything in a program, as bytes. Two traces of one program give the same bytes, in any process, and programs that
/// differ in anything do not.
std::string key_of(const Program& program);

/// The same without where each statement was written, and in a form that every later release keeps.
std::string tuning_key_of(const Program& program);

/// Every fact about a target, as bytes.
std::string key_of(const Target& target);

}  // namespace tegula
