#include "emit/cpu.h"

#include <algorithm>

#include "analysis/effects.h"
#include "emit/plan.h"
#include "emit/printer.h"

namespace tegula {
namespace {

constexpr std::string_view kScalarPrelude =
#include "prelude/cpp_types.h.inc"
    ""
#include "prelude/scalar.h.inc"
    ""
#include "prelude/cpp_scalar.h.inc"
    ;
constexpr std::string_view kHostPrelude =
#include "prelude/host.h.inc"
    ;
constexpr std::string_view kTaskPrelude =
#include "prelude/task.h.inc"
    ;
constexpr std::string_view kGemmPrelude =
#include "prelude/gemm.h.inc"
    ;

constexpr std::string_view kForeignOnHost =
#include "prelude/foreign.h.inc"
    ;

constexpr int64_t kLargestOnStack = 1024;
constexpr int64_t kCacheLineBytes = 64;

bool is_in_scratch(const Buffer& buffer) {
  if (buffer->scope == Scope::Local) return storage_bytes(buffer) > kLargestOnStack;
  return buffer->scope != Scope::Global;
}

/// The compiler's name for an order. A load cannot release, and a store cannot acquire.
std::string_view order_name(const Atomic& atomic) {
  if (atomic.order == MemoryOrder::Sequential) return "__ATOMIC_SEQ_CST";
  const bool both_ways = atomic.order == MemoryOrder::AcquireRelease;
  const bool acquires = (both_ways || atomic.order == MemoryOrder::Acquire) && atomic.kind != Atomic::Kind::Store;
  const bool releases = (both_ways || atomic.order == MemoryOrder::Release) && atomic.kind != Atomic::Kind::Load;
  if (acquires) return releases ? "__ATOMIC_ACQ_REL" : "__ATOMIC_ACQUIRE";
  return releases ? "__ATOMIC_RELEASE" : "__ATOMIC_RELAXED";
}

/// An offset with the arithmetic on `counter` done in 64 bits. Since int wraps, the host's compiler could not
/// otherwise tell that the address moves in equal steps.
Expr widen_offset(const Expr& offset, const Expr& counter) {
  const Exprs& sides = offset->operands;
  if (offset->op == Op::Cast && offset->type == DType::Int64 && sides[0]->type == DType::Int32) {
    return widen_offset(sides[0], counter);
  }
  const bool linear = offset->op == Op::Add || offset->op == Op::Subtract || offset->op == Op::Multiply;
  if (!linear || !is_signed(offset->type) || bits_of(offset->type) < 32 || !uses(offset, counter)) {
    return cast(DType::Int64, offset);
  }
  return binary(offset->op, widen_offset(sides[0], counter), widen_offset(sides[1], counter));
}

class CpuPrinter : public Printer {
 public:
  CpuPrinter(const Program& program, const Target& target) : program_(program), target_(target) {
    print_sources(program, kForeignOnHost);
  }

  void print_launch(const Launch& launch, Artifact::Launch& planned) {
    // The block is a function of its own so that its tiles can be `__restrict` parameters.
    std::vector<std::string> parameters;
    std::vector<std::string> arguments;
    enter_scope();
    for (const auto& [tensor, scalar] : entry_arguments(program_)) {
      const std::string type = tensor ? storage_name(tensor->type) + "*" : type_name(scalar->type);
      parameters.push_back(text("{} {}", type, tensor ? declare(tensor) : declare(scalar)));
      arguments.push_back(text("tg::argument<{}>(words[{}])", type, arguments.size()));
    }
    for (const Buffer& buffer : buffers_in(launch.body)) {
      if (!is_in_scratch(buffer)) continue;
      parameters.push_back(text("{}* __restrict {}", storage_name(buffer->type), declare(buffer)));
      arguments.push_back(text("({}*)(scratch + {})", storage_name(buffer->type), place(buffer, planned)));
    }
    const Var& index = launch.blocks.front();
    parameters.push_back(text("{} {}", type_name(index->type), declare(index)));
    arguments.emplace_back("block");

    locate(launch.where);
    open(text("static __attribute__((noinline)) const char* {}_block(\n    {})", planned.entry,
              join(parameters, ",\n    ")));
    print(launch.body);
    line("return nullptr;");
    close();
    leave_scope();
    line("");

    open(text(R"(extern "C" const char* {}(const tg::u64* words, tg::i64 first, tg::i64 last, char* scratch))",
              planned.entry));
    open("for (tg::i64 block = first; block < last; ++block)");
    line(text("const char* failure = {}_block(\n        {});", planned.entry, join(arguments, ",\n        ")));
    line("if (failure) return failure;");
    close();
    line("return nullptr;");
    close();
    line("");
  }

  std::string source() const {
    return text("#define TG_FUNCTION inline __attribute__((always_inline))\n\n{}\n{}\n{}\n{}\n{}", kScalarPrelude,
                kHostPrelude, kTaskPrelude, multiplies_ ? kGemmPrelude : "", finish());
  }

 private:
  /// Takes room for `buffer` in the launch's scratch memory.
  int64_t place(const Buffer& buffer, Artifact::Launch& planned) const {
    const int64_t offset = planned.shared_bytes;
    if (storage_bytes(buffer) > target_.shared_bytes - offset) {
      throw UnsupportedError(buffer->where,
                             "`{}` needs {} bytes and the block's other tiles {}, but the limit on {} is {}",
                             buffer->name, storage_bytes(buffer), offset, target_.name, target_.shared_bytes)
          .hint("use smaller tiles");
    }
    planned.shared_bytes += round_up(storage_bytes(buffer), kCacheLineBytes);
    return offset;
  }

  void statement(const Stmt& stmt) override {
    if (const auto* allocate = stmt.as<Allocate>(); allocate && is_in_scratch(allocate->buffer)) return;
    if (const auto* gemm = stmt.as<Gemm>()) return print_gemm(*gemm);
    if (const auto* atomic = stmt.as<Atomic>()) return print_atomic(*atomic, stmt.where());
    if (const auto* message = stmt.as<Print>()) {
      line(text("__builtin_printf({});", printf_arguments(*message)));
      return line("::fflush(nullptr);");
    }
    if (const auto* check = stmt.as<Assert>()) {
      const Error failure(stmt.where(), "assertion failed{}{}", check->message.empty() ? "" : ": ", check->message);
      return line(text("if (!{}) return {};", print(check->condition, Level::Prefix), string_literal(failure.what())));
    }
    const Expr outer = counter_;
    if (const auto* loop = stmt.as<For>()) counter_ = loop->variable;
    Printer::statement(stmt);
    counter_ = outer;
  }

  /// Leaves out the casts that C makes by itself, of which offsets have many.
  Code spell(const Expr& expr) override {
    if (expr->type != DType::Int64 || expr->op < Op::Add || expr->op > Op::Multiply) return Printer::spell(expr);
    ExprNode plain{.op = expr->op, .type = expr->type, .operands = expr->operands};
    for (Expr* side : {&plain.operands[1], &plain.operands[0]}) {
      if ((*side)->op != Op::Cast || (*side)->operands[0]->type != DType::Int32) continue;
      *side = (*side)->operands[0];
      break;
    }
    return Printer::spell(Expr(std::move(plain)));
  }

  Element widened(Element element) const {
    Expr& offset = element.indices.front();
    if (counter_ && offset.get() != counter_.get() && uses(offset, counter_)) offset = widen_offset(offset, counter_);
    return element;
  }
  Code load_element(const Element& element) override { return Printer::load_element(widened(element)); }
  void store_element(const Element& element, const Expr& value) override {
    Printer::store_element(widened(element), value);
  }

  void loop_hints(const For& loop) override {
    if (loop.kind != For::Kind::Independent || contains<For, While, Print, Assert, Foreign>(loop.body)) return;
    // A thread's own array may carry a value from one iteration to the next; the compiler sees that in a variable.
    const bool carries = std::ranges::any_of(effects_of(loop.body).writes, [](const Buffer& buffer) {
      return buffer->scope == Scope::Local && !is_scalar(buffer);
    });
    line(carries ? "TG_VECTORIZE" : "TG_INDEPENDENT");
  }

  void print_gemm(const Gemm& gemm) {
    multiplies_ = true;
    const auto pitch = [](const Region& region) { return constant_shape(region.buffer).back(); };
    std::vector<std::string> arguments;
    for (const Region* region : {&gemm.a, &gemm.b, &gemm.c}) {
      arguments.push_back(address({region->buffer, {row_major(region->starts, constant_shape(region->buffer))}, true}));
    }
    arguments.push_back(print(gemm.clear));
    line(text("tg::Product<{}, {}, {}, {}, {}, {}>::multiply<{}, {}>({});", type_name(gemm.c.buffer->type), gemm.k(),
              gemm.transpose_a ? 1 : pitch(gemm.a), gemm.transpose_a ? pitch(gemm.a) : 1, pitch(gemm.b), pitch(gemm.c),
              gemm.m(), gemm.n(), join(arguments)));
  }

  void print_atomic(const Atomic& atomic, const SourceLocation& where) {
    const DType type = atomic.at.buffer->type;
    const Var value("value", type);
    const Var seen = atomic.previous ? atomic.previous : Var("seen", type);
    if (atomic.value) statement({Let{value, atomic.value}, where});
    const std::string location = address(atomic.at);
    const std::string cell = fresh("cell");
    line(text("{}* const {} = {};", type_name(type), cell, location));
    if (atomic.kind == Atomic::Kind::Store && !atomic.previous) {
      return line(text("tg::atomic_store({}, {}, {});", cell, name(value), order_name(atomic)));
    }
    const bool only_loads = atomic.kind == Atomic::Kind::Load;
    line(text("{} {} = tg::atomic_load({}, {});", type_name(type), declare(seen), cell,
              only_loads ? order_name(atomic) : "__ATOMIC_RELAXED"));
    if (only_loads) return;
    const Expr wanted = updated(atomic.kind, seen, value);
    line(text("while (!tg::atomic_replace({}, {}, {}, {})) continue;", cell, name(seen), print(wanted),
              order_name(atomic)));
  }

  const Program& program_;
  const Target& target_;
  Expr counter_;  ///< The variable of the innermost loop being printed.
  bool multiplies_ = false;
};

}  // namespace

void emit_cpu(const Program& program, const Target& target, Artifact& artifact) {
  CpuPrinter printer(program, target);
  for (size_t index = 0; index < program.launches.size(); ++index) {
    artifact.launches[index].entry = safe_identifier(text("launch{}_{}", index, program.name));
    artifact.launches[index].shared_bytes = 0;
    printer.print_launch(program.launches[index], artifact.launches[index]);
  }
  artifact.source = printer.source();
}

}  // namespace tegula
