// Copies a run of bytes between a thread's arrays in words. The device's compiler would take each word apart.
//
//   for m in 8: a[m] = b[m]   =>   for m in 2: words(a)[m] = words(b)[m]
//
// Runs on each thread's unrolled loops, on the targets whose arrays `pair_conversions` also views in wider types.
#include <algorithm>

#include "analysis/address.h"
#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/lower/lower.h"

namespace tegula {
namespace {

bool is_array_of_bytes(const Buffer& buffer) {
  return buffer->scope == Scope::Local && !root(buffer)->tiles && bits_of(buffer->type) == 8;
}

Stmt in_words(const Stmt& stmt, const Facts& outside) {
  const auto* loop = stmt.as<For>();
  if (!loop || !loop->body || loop->unroll == 0 || loop->extent.constant().value_or(1) % kRegisterBytes != 0)
    return stmt;
  const Expr words = loop->extent / kRegisterBytes;
  const Var byte("byte");
  const Facts facts = outside.within(loop->variable, words).within(byte, kRegisterBytes);
  const auto as_word = [&](const Element& element) -> std::optional<Element> {
    const Buffer& buffer = element.buffer;
    if (!is_array_of_bytes(buffer)) return std::nullopt;
    const int64_t count = volume(constant_shape(buffer));
    const auto offset = [&](const Expr& at) {
      return substitute(offset_of(element), {{loop->variable, loop->variable * kRegisterBytes + at}});
    };
    if (count % kRegisterBytes != 0 || offset(0)->reads_memory || !facts.divisible(offset(0), kRegisterBytes) ||
        !facts.prove(equal(offset(byte), offset(0) + byte))) {
      return std::nullopt;
    }
    return Element{flat_view(buffer, DType::UInt32, count / kRegisterBytes), {offset(0) / kRegisterBytes}, true};
  };
  Stmts copies = statements_of(loop->body);
  for (Stmt& copy : copies) {
    const auto* store = copy.as<Store>();
    const auto to = store && store->value->op == Op::Load ? as_word(store->to) : std::nullopt;
    const auto from = to ? as_word(element_of(store->value)) : std::nullopt;
    if (!from) return stmt;
    copy = assign(*to, load(*from), copy.where());
  }
  return stmt.with(&For::extent, words).with(&For::body, block(copies));
}

}  // namespace

Launch copy_words(Launch launch, const Context& context) {
  if (context.target.computes_pairs && std::ranges::any_of(buffers_in(launch.body), is_array_of_bytes))
    launch.body = rewrite(launch.body, context.facts(launch), in_words);
  return launch;
}

}  // namespace tegula
