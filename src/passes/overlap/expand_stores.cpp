// Writes each staged store out as a loop over its boxes, once no other pass needs to know its parts.
#include "ir/visit.h"
#include "passes/overlap/overlap.h"

namespace tegula {

Launch expand_stores(Launch launch, const Context& /*context*/) {
  launch.body = rewrite_each<StagedStore>(launch.body, [](const StagedStore& store, const Stmt& stmt) -> Stmt {
    const SourceLocation& where = stmt.where();
    const int64_t slots = store.staging->shape[0]->integer;
    const auto wait = [&](int64_t pending) { return Stmt(Wait{Queue::Stores, static_cast<int>(pending)}, where); };
    const Stmt warp_barrier(Barrier{Barrier::Span::Warp}, where);
    const Stmt steps = block({when(equal(store.box, 0), wait(0), when(store.box >= slots, wait(slots - 1))),
                              warp_barrier,
                              store.compute,
                              {Fence{Fence::Kind::AsyncProxy}, where},
                              warp_barrier,
                              when(call(Function::Elect, {}), block({store.send, {Commit{Queue::Stores}, where}}))});
    return {For{store.box, store.boxes, when(store.due, steps), For::Kind::Independent, For::kUnrollFully}, where};
  });
  return launch;
}

}  // namespace tegula
