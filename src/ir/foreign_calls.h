// The foreign calls of a program, in the order of its text.
#pragma once

#include "ir/program.h"

namespace tegula {

Stmts foreign_calls(const Program& program);
/// `dropped` has an entry for each call. The result of one that is dropped is zero.
Program drop_foreign_calls(Program program, const std::vector<bool>& dropped);

/// Whether the launch calls into source that counts the block's threads, makes them all meet or has shared memory of
/// its own. The launch must then keep the threads and the shared memory that the user gave it.
bool calls_block_wide_source(const Launch& launch, const Program& program);
/// Whether the program's source asks which thread runs it.
bool source_names_threads(const Program& program);

}  // namespace tegula
