// The foreign calls of a program, in the order of its text.
#pragma once

#include "ir/program.h"

namespace tegula {

Stmts foreign_calls(const Program& program);
/// `dropped` has an entry for each call. The result of one that is dropped is zero.
Program drop_foreign_calls(Program program, const std::vector<bool>& dropped);

}  // namespace tegula
