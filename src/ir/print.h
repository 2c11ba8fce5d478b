#pragma once

#include <string>

#include "ir/program.h"

namespace tegula {

/// Readable text, in the user's names, for messages and for looking at the IR.
std::string to_string(const Expr& expr);
std::string to_string(const Region& region);
std::string to_string(const Stmt& stmt);
std::string to_string(const Program& program);

}  // namespace tegula
