// Follows the values that are read from memory which nothing wrote.
//
// Kernels move such values about with no harm, as in the rows of a tile that lie past a tensor's edge. So the read only
// gives the value a Mark, which stands for its report and goes with it from one array of registers or shared buffer to
// the next, also through shuffles. The report is made when the value is stored to global memory or is put to any use
// but an assignment.
#pragma once

#include "runtime/simulator/services.h"

namespace tegula::simulator {

/// The mark for a read of unwritten bytes at `place`. `report` is called for the first such read of each line.
Mark mark_of_read(const Place& place, const std::function<Error()>& report);
/// Notes that the statement at `line` has read bytes with these marks.
void carry(Thread& thread, std::span<const Mark> marks, int line);
/// The marks of the bytes at a place in registers or shared memory; null if the block has none in the latter.
Mark* marks_at(Block& block, const Place& place);
/// Gives those of a thread's registers that nothing wrote the mark of a read at this place.
void mark_as_read(const Thread& thread, const Place& place, int bytes);

/// Carries the marks that a read finds, or leaves those that are carried where a write goes.
void follow_marks(Thread& thread, const Place& place, int bytes, Use use);
/// The thread's statement has used what it read: reports any marks on that.
void use_marks(Thread& thread);

}  // namespace tegula::simulator
