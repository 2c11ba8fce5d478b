// Writes each staged store out as a loop over its boxes, once no other pass needs to know its parts.
#include "ir/visit.h"
#include "passes/overlap/overlap.h"

namespace tegula {
namespace {

Stmt expand(const StagedStore& store, const Stmt& stmt) {
  const SourceLocation& where = stmt.where();
  const int64_t slots = store.staging->shape[0]->integer;
  const auto wait = [&](int64_t pending) { return Stmt(Wait{Queue::Stores, static_cast<int>(pending)}, where); };
  const auto for_boxes = [&](const Stmt& body) {
    return Stmt(For{store.box, store.boxes, body, For::Kind::Independent, For::kUnrollFully}, where);
  };
  const auto fill_and_send = [&](const Stmt& fill, const Stmt& send) {
    const Stmt warp_barrier(Barrier{Barrier::Span::Warp}, where);
    return block({warp_barrier,
                  fill,
                  {Fence{Fence::Kind::AsyncProxy}, where},
                  warp_barrier,
                  when(call(Function::Elect, {}), block({send, {Commit{Queue::Stores}, where}}))});
  };
  // A fence and a commit each stall the warp for hundreds of cycles, so boxes that all have a slot share them.
  if (store.due.is(1) && store.boxes <= slots)
    return block({wait(0), fill_and_send(for_boxes(store.compute), duplicate(for_boxes(store.send)))});
  const Stmt make_room = when(equal(store.box, 0), wait(0), when(store.box >= slots, wait(slots - 1)));
  return for_boxes(when(store.due, block({make_room, fill_and_send(store.compute, store.send)})));
}

}  // namespace

Launch expand_stores(Launch launch, const Context& /*context*/) {
  launch.body = rewrite_each<StagedStore>(launch.body, expand);
  return launch;
}

}  // namespace tegula
