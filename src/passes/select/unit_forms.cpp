#include "passes/select/unit_forms.h"

#include <algorithm>
#include <tuple>

#include "ir/visit.h"

namespace tegula {
namespace {

bool is_reached_fragment(const Buffer& buffer, const BufferSet& reached) {
  return buffer->scope == Scope::Fragment && reached.contains(root(buffer));
}

/// The length of the runs that a lane holds along an operand's rows in memory.
int64_t run_along_rows(const MatrixUnit::Operand& operand, bool transposed) {
  if (!operand.registers || operand.registers->slot.empty()) return 0;
  const Digit& first = operand.registers->slot.front();
  return (first.axis == kRow) == transposed && first.stride == 1 ? first.extent : 0;
}

}  // namespace

BufferSet written_from(const Stmt& body, const std::function<bool(const Stmt&, const Effects&)>& starts) {
  BufferSet reached;
  const auto is_reached = [&](const Buffer& read) { return is_reached_fragment(read, reached); };
  for (size_t known = SIZE_MAX; known != reached.size();) {
    known = reached.size();
    walk(body, [&](const Stmt& stmt) {
      if (!stmt.is<Parallel, Copy, Gemm>()) return;
      const Effects own = effects_of(stmt);
      if (starts(stmt, own) || std::ranges::any_of(own.reads, is_reached))
        reached.insert(own.writes.begin(), own.writes.end());
    });
  }
  return reached;
}

UnitForms::UnitForms(const Stmt& body, const Target& target)
    : target_(target),
      from_products_(written_from(body, [](const Stmt& stmt, const Effects& /*own*/) { return stmt.is<Gemm>(); })) {
  walk(body, [&](const Stmt& stmt) {
    if (!stmt.is<Parallel, Copy, Gemm>()) return;
    const Effects own = effects_of(stmt);
    for (const Buffer& read : own.reads) {
      if (read->scope == Scope::Fragment)
        fragments_[root(read)].flows_into.insert(own.writes.begin(), own.writes.end());
    }
    const auto* gemm = stmt.as<Gemm>();
    if (gemm == nullptr) return;
    if (gemm->a.buffer->scope == Scope::Fragment) fragments_[root(gemm->a.buffer)].is_left_operand = true;
    if (gemm->c.buffer->scope == Scope::Fragment) fragments_[root(gemm->c.buffer)].sums_of.insert(kind_of(*gemm));
    has_right_fragment_ = has_right_fragment_ || gemm->b.buffer->scope == Scope::Fragment;
  });
}

/// Whether the GEMM's sums reach no other kind of product, which would want them in the usual layout.
bool UnitForms::may_rearrange_sums(const Gemm& gemm) const {
  const Buffer& sums = root(gemm.c.buffer);
  BufferSet reached{sums};
  for (std::vector<Buffer> waiting{sums}; !waiting.empty();) {
    const auto found = fragments_.find(waiting.back());
    waiting.pop_back();
    if (found == fragments_.end()) continue;
    const auto& [buffer, uses] = *found;
    const size_t alike = buffer == sums ? uses.sums_of.count(kind_of(gemm)) : 0;
    if (uses.is_left_operand || uses.sums_of.size() > alike) return false;
    for (const Buffer& written : uses.flows_into) {
      if (reached.insert(written).second) waiting.push_back(written);
    }
  }
  return !has_right_fragment_;
}

std::vector<const MatrixUnit*> UnitForms::better_for(const Gemm& gemm) const {
  const MatrixUnit& unit = *gemm.unit;
  std::vector<const MatrixUnit*> forms = target_.units;
  std::erase_if(forms, [&](const MatrixUnit* form) {
    return form == &unit ||
           std::tie(form->name, form->m, form->k, form->types) != std::tie(unit.name, unit.m, unit.k, unit.types);
  });
  if (forms.empty()) return forms;

  const bool takes_sums = is_reached_fragment(gemm.a.buffer, from_products_);
  const auto merit = [&](const MatrixUnit* form) {
    const int64_t a = run_along_rows(form->a, gemm.transpose_a);
    const int64_t b = run_along_rows(form->b, gemm.transpose_b);
    const bool continues = takes_sums && form->a.registers && form->a.registers->thread == unit.c.thread;
    return std::tuple(continues, (a > 0 ? 1 : 0) + (b > 0 ? 1 : 0), a + b);
  };
  const bool keeps_sums = !may_rearrange_sums(gemm);
  std::erase_if(forms, [&](const MatrixUnit* form) {
    return merit(form) <= merit(&unit) || (keeps_sums && form->c.thread != unit.c.thread);
  });
  std::ranges::stable_sort(forms, std::greater(), merit);
  return forms;
}

}  // namespace tegula
