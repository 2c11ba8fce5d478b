// The thread-level statements that Metal spells in its own way, or lacks.
#include "analysis/facts.h"
#include "analysis/shuffles.h"
#include "emit/metal_printer.h"
#include "emit/plan.h"
#include "target/apple.h"

namespace tegula {
namespace {

constexpr const char* kRelaxed = "metal::memory_order_relaxed";
constexpr const char* kBothMemories = "metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device";

}  // namespace

void MetalPrinter::bind(const Var& variable, const std::string& value) {
  line(text("const {} {} = {};", type_name(variable->type), declare(variable), value));
}

void MetalPrinter::statement(const Stmt& stmt) {
  if (stmt.where()) location_ = stmt.where();
  if (const auto* check = stmt.as<Assert>()) return print_assert(*check);
  if (const auto* atomic = stmt.as<Atomic>()) return print_atomic(*atomic);
  if (const auto* shuffle = stmt.as<Shuffle>()) return print_shuffle(*shuffle);
  if (const auto* barrier = stmt.as<Barrier>()) return print_barrier(*barrier);
  if (const auto* move = stmt.as<Move>()) return print_move(*move);
  if (const auto* product = stmt.as<MatrixMultiply>()) return print_product(*product);
  if (const auto* team = stmt.as<Team>()) {
    const Var& thread = launch_->thread;
    return print(when(both(thread >= team->first, thread < team->first + team->count), team->body));
  }
  // Nothing is asynchronous, so there is nothing to wait for.
  if (stmt.is<Commit, Wait, Fence>()) return;
  if (stmt.is<Arrive, AwaitPhase>()) refuse("phase barriers", "use T.copy and T.sync_threads");
  if (stmt.is<Print>()) refuse("T.print", "store the values in a tensor, or print on the target cpu");
  if (const auto* allocate = stmt.as<Allocate>()) {
    if (allocate->address) refuse("tensors at an address", "pass the tensor as a parameter");
    require_type(allocate->buffer->type);
  }
  Printer::statement(stmt);
}

void MetalPrinter::print_assert(const Assert& check) {
  const Error failure(location_, "assertion failed{}{}", check.message.empty() ? "" : ": ", check.message);
  messages_.push_back({.pieces = {failure.what()}, .fails = true});
  line(text("if (!{}) metal::atomic_store_explicit(tg_failure + 0, {}u, {});", print(check.condition, Level::Prefix),
            messages_.size(), kRelaxed));
}

void MetalPrinter::print_atomic(const Atomic& atomic) {
  const Buffer& buffer = atomic.at.buffer;
  const DType type = buffer->type;
  if (bits_of(type) > kWordBits) refuse(text("atomics on {}", name_of(type)), "use 32 bits");
  if (atomic.order != MemoryOrder::Relaxed) refuse("atomics that order memory", "split the work into two T.Kernel");
  const bool adds_float = type == DType::Float32 && atomic.kind == Atomic::Kind::Add && buffer->scope == Scope::Global;
  if (type != DType::Int32 && type != DType::UInt32 && !adds_float) return print_exchange_loop(atomic);

  constexpr const char* kNames[] = {"fetch_add", "fetch_max", "fetch_min", "fetch_and", "fetch_or", "load", "store"};
  const std::string value = atomic.value ? print(atomic.value) + ", " : "";
  const std::string call = text("metal::atomic_{}_explicit(({} metal::atomic_{}*)({}), {}{})",
                                kNames[static_cast<int>(atomic.kind)], space_of(buffer),
                                adds_float        ? "float"
                                : is_signed(type) ? "int"
                                                  : "uint",
                                place(atomic.at), value, kRelaxed);
  if (atomic.previous) return bind(atomic.previous, call);
  line(call + ";");
}

void MetalPrinter::print_exchange_loop(const Atomic& atomic) {
  const Buffer& buffer = atomic.at.buffer;
  const DType type = buffer->type;
  const int bits = type == DType::Bool ? 8 : bits_of(type);
  const DType carrier = bits == kWordBits ? DType::UInt32 : bits == 16 ? DType::UInt16 : DType::UInt8;
  const Expr mask = integer(UINT32_MAX >> (kWordBits - bits), DType::UInt32);
  const Var index("index", atomic.at.indices[0]->type), shift("shift", DType::UInt32), seen("seen", DType::UInt32);
  const Var value("value", type);
  const Expr old = reinterpret(type, cast(carrier, binary(Op::BitAnd, binary(Op::ShiftRight, seen, shift), mask)));

  if (atomic.previous) line(text("{} {};", type_name(type), declare(atomic.previous)));
  open("");
  bind(index, print(atomic.at.indices[0]));
  bind(shift, print(cast(DType::UInt32, index % (kWordBits / bits) * bits)));
  const std::string word = fresh("word");
  line(text("const auto {} = ({} metal::atomic_uint*){} + {};", word, space_of(buffer), pointer(buffer),
            print(index / (kWordBits / bits), Level::Product)));
  if (atomic.value) bind(value, print(atomic.value));
  line(text("tg::u32 {} = metal::atomic_load_explicit({}, {});", declare(seen), word, kRelaxed));
  if (atomic.value) {
    const Expr next = updated(atomic.kind, old, value);
    const Expr field = binary(Op::BitAnd, cast(DType::UInt32, reinterpret(carrier, next)), mask);
    const Expr others = binary(Op::BitAnd, seen, unary(Op::BitNot, binary(Op::ShiftLeft, mask, shift)));
    open(text("while (!metal::atomic_compare_exchange_weak_explicit({0}, &{1}, {2}, {3}, {3}))", word, name(seen),
              print(binary(Op::BitOr, others, binary(Op::ShiftLeft, field, shift))), kRelaxed));
    close();
  }
  if (atomic.previous) line(text("{} = {};", name(atomic.previous), print(old)));
  close();
}

void MetalPrinter::print_shuffle(const Shuffle& shuffle) {
  if (is_match(shuffle)) {
    for (const Stmt& step : match_by_votes(shuffle, location_)) print(step);
    return;
  }
  if (shuffle.kind == Shuffle::Kind::Ballot) {
    return bind(shuffle.result,
                text("tg::u32(metal::simd_vote::vote_t(metal::simd_ballot({})))", print(shuffle.value)));
  }
  const Expr source = Facts().within(launch_->lane, target_.warp_size).simplify(source_of(shuffle, launch_->lane));
  const std::string value = print(shuffle.value);
  bind(shuffle.result, text("tg::shuffle<{}>({}, {})", type_name(shuffle.value->type), value, print(source)));
}

void MetalPrinter::print_barrier(const Barrier& barrier) {
  if (barrier.span == Barrier::Span::Grid) refuse("barrier for the grid", "split the work into two T.Kernel");
  if (barrier.name != 0 || !barrier.waits) internal_error("Metal has no named barrier", location_);
  const bool is_warp = barrier.span == Barrier::Span::Warp;
  line(text("metal::{}_barrier({});", is_warp ? "simdgroup" : "threadgroup", kBothMemories));
}

void MetalPrinter::print_move(const Move& move) {
  const DType type = move.to.buffer->type;
  const int bytes = move.count * bytes_of(type);
  if (move.instruction != CopyInstruction::Vector || move.adds) internal_error("Metal has no such copy", location_);
  const auto vector_at = [&](const Element& element) {
    return text("*({} tg::{}*)({})", space_of(element.buffer), bytes == 1 ? "u8" : text("bytes{}", bytes),
                place(element));
  };
  const std::string from = vector_at(move.from);
  line(text("{} = {};", vector_at(move.to), from));
}

void MetalPrinter::print_product(const MatrixMultiply& product) {
  const MatrixUnit& unit = *product.unit;
  const std::string function = unit.family == MatrixUnit::Family::Simdgroup
                                   ? "simdgroup_product"
                                   : text("tensor_product<{}, {}>", is_transposed(unit.a), is_transposed(unit.b));
  line(text("tg::{}({});", function, join({place(product.c), place(product.a.start), place(product.b.start)})));
}

}  // namespace tegula
