// Lets the program that embeds Tegula stop long work, as Python must at Ctrl-C.
#pragma once

namespace tegula {

/// Installs a function for the whole process that throws if the calling thread's work should end.
void set_interrupt_check(void (*check)());

/// Runs that function, unless this thread did so a moment ago. Long work calls it wherever it may be left by an
/// exception.
void allow_interrupt();

}  // namespace tegula
