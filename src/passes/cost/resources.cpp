#include "passes/cost/resources.h"

#include <algorithm>

#include "ir/visit.h"
#include "passes/shared/gemm_layouts.h"
#include "passes/shared/teams.h"

namespace tegula {
namespace {

/// Fragments this small, such as a number for each row, are mostly short-lived: about half are live at once.
constexpr int kFewBytes = 8;

int round_down(int registers) { return registers / RegisterBudget::kStep * RegisterBudget::kStep; }

}  // namespace

int64_t array_registers(const Stmt& stmt) {
  BufferSet cursors;
  walk(stmt, [&](const Stmt& inner) {
    if (const auto* step = inner.as<RingStep>()) cursors.insert(step->cursor);
  });
  int64_t bytes = 0;
  for (const Buffer& buffer : buffers_in(stmt)) {
    const int64_t held = buffer->layout ? buffer->layout->slots() * bytes_of(buffer->type) : 0;
    bytes += held > kFewBytes ? held : held / 2;
    if (buffer->scope == Scope::Local && !cursors.contains(buffer)) bytes += storage_bytes(buffer);
  }
  return bytes / kRegisterBytes;
}

int registers_to_issue(const Stmt& stmt) {
  int most = 0;
  walk(stmt, [&](const Stmt& inner) {
    const auto* gemm = inner.as<Gemm>();
    if (!gemm || gemm->unit->in_tensor_memory) return;
    const int sums = gemm->unit->m * instruction_width(*gemm) / gemm->unit->threads * bytes_of(gemm->c.buffer->type);
    most = std::max(most, sums / kRegisterBytes + RegisterBudget::kConsumerScalars);
  });
  return most;
}

int64_t total_shared_bytes(const Stmt& stmt) {
  int64_t bytes = 0;
  for (const Buffer& buffer : buffers_in(stmt)) bytes += buffer->scope == Scope::Shared ? storage_bytes(buffer) : 0;
  return bytes;
}

int64_t blocks_in_shared_memory(int64_t bytes, const Target& target) {
  return target.processor_shared_bytes / std::max<int64_t>(bytes + target.reserved_shared_bytes, 1);
}

UnsupportedError out_of_shared_memory(const Launch& launch, const Target& target) {
  constexpr size_t kNamed = 5;
  std::vector<Buffer> buffers;
  std::ranges::copy_if(buffers_in(launch.body), std::back_inserter(buffers),
                       [](const Buffer& buffer) { return buffer->scope == Scope::Shared; });
  std::ranges::stable_sort(buffers, std::greater(), storage_bytes);
  std::vector<std::string> parts;
  for (const Buffer& buffer : buffers) {
    if (parts.size() < kNamed) parts.push_back(text("`{}` ({})", buffer->name, storage_bytes(buffer)));
  }
  const SourceLocation& where = buffers.front()->where ? buffers.front()->where : launch.where;
  return UnsupportedError(where,
                          "the kernel needs {} bytes of shared memory, but {} has {}; the largest buffers are {}",
                          launch.shared_bytes, target.name, target.shared_bytes, join(parts))
      .hint("use smaller tiles");
}

std::optional<RegisterBudget> RegisterBudget::of(const Launch& launch, const Target& target) {
  const Stmt producer = team_with(launch.body, Team::Role::Producer);
  if (!producer || producer.as<Team>()->count != target.register_group) return std::nullopt;
  return RegisterBudget{launch.threads - target.register_group, target.register_group, target};
}

int RegisterBudget::at_entry(int blocks) const {
  return round_down(target.registers_on_entry(blocks * (consumers + producers)));
}

int RegisterBudget::after_trade(int blocks, int kept) const {
  const int rest = at_entry(blocks) * (consumers + producers) - kept * producers;
  return std::min(round_down(target.max_registers) - kStep, round_down(rest / consumers));
}

}  // namespace tegula
