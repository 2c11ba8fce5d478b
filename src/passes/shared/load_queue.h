// What the asynchronous copies of Queue::Loads write.
#pragma once

#include "ir/visit.h"

namespace tegula {

/// The shared buffers that `stmt` may still be filling when it is over.
BufferSet filled_later(const Stmt& stmt);

/// Tells each of the user's waits which buffers it may complete, so that no use of those is moved across it.
Stmt name_awaited_buffers(const Stmt& body);

}  // namespace tegula
