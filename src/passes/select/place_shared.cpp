// Gives each shared buffer a placement: the user's layout, else the widest swizzle that every matrix unit reading it
// accepts. A user's layout that equals a placement becomes that placement, so that the same instructions apply.
#include "ir/visit.h"
#include "passes/select/select.h"
#include "passes/shared/gemm_layouts.h"

namespace tegula {

Launch place_shared(Launch launch, const Context& context) {
  std::map<Buffer, std::vector<Placement>, BufferOrder> choices;
  const BufferSet punned = punned_buffers(launch.body);
  for (const Buffer& buffer : buffers_in(launch.body)) {
    if (buffer->scope == Scope::Shared && buffer->arrivals.empty())
      choices[buffer] = possible_placements(buffer, punned);
  }
  context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const auto* gemm = stmt.as<Gemm>();
    for (const Role role : {Role::A, Role::B}) {
      if (!gemm || !reads_in_place(*gemm, role)) continue;
      std::erase_if(choices.at(root(OperandView(*gemm, role).region.buffer)), [&](const Placement& placement) {
        return !can_read_swizzled(*gemm, role, placement.swizzle_bytes, site.facts);
      });
    }
    return stmt;
  });
  BufferMap placed;
  for (const auto& choice : choices) {
    if (choice.second.empty()) continue;
    placed[choice.first] = changed(choice.first, [&](BufferNode& node) {
      node.order.reset();
      node.placement = choice.second.front();
    });
  }
  launch.body = replace_buffers(launch.body, placed);
  return launch;
}

}  // namespace tegula
