// HIP kernels read as CUDA's do. They differ in their prelude, their barriers and their matrix instructions.
#include "emit/hip.h"

#include <algorithm>

#include "analysis/effects.h"
#include "analysis/shuffles.h"
#include "emit/cuda_printer.h"
#include "support/sections.h"

namespace tegula {
namespace {

constexpr std::string_view kHipFiles[] = {
#include "prelude/hip_frame.h.inc"
    ""
#include "prelude/cpp_types.h.inc"
    ""
#include "prelude/scalar.h.inc"
    ""
#include "prelude/cpp_scalar.h.inc"
    ,
#include "prelude/hip_scalar.h.inc"
    ,
#include "prelude/cuda_common.h.inc"
    ,
#include "prelude/device_buffers.h.inc"
    ,
#include "prelude/hip_instructions.h.inc"
};

class HipPrinter : public CudaPrinter {
 public:
  using CudaPrinter::CudaPrinter;

 private:
  std::string prelude_for(std::string_view kernels) const override {
    return text("#define TG_WAVE {}\n{}", target_.warp_size, needed_sections(kHipFiles, kernels, ""));
  }

  void print_kernel(const Launch& launch, Artifact::Launch& plan) override {
    written_ = effects_of(launch.body).writes;
    has_touched_written_ = false;
    CudaPrinter::print_kernel(launch, plan);
  }

  /// Whether the statement's own accesses may include a tensor that the launch writes.
  bool touches_written(const Stmt& stmt) const {
    const auto is_written = [&](const Access& access) {
      const Buffer& tensor = root(access.buffer);
      return tensor->scope == Scope::Global && (written_.contains(tensor) || tensor->may_overlap || tensor->at_address);
    };
    return stmt.is<Foreign, Atomic>() || std::ranges::any_of(own_accesses(stmt), is_written);
  }

  void statement(const Stmt& stmt) override {
    if (stmt.where()) location_ = stmt.where();
    // All of a loop's body comes before each barrier in it.
    const auto touches = [&](const Stmt& inner) { return touches_written(inner); };
    has_touched_written_ = has_touched_written_ || (stmt.is<For, While>() ? any_of(stmt, touches) : touches(stmt));

    // Nothing is asynchronous, so there is nothing to wait for.
    if (stmt.is<Commit, Wait, Fence>()) return;
    if (stmt.is<Arrive, AwaitPhase>()) {
      throw UnsupportedError(location_, "{} has no phase barriers", target_.name).hint("use T.copy and T.sync_threads");
    }
    if (const auto* shuffle = stmt.as<Shuffle>(); shuffle && is_match(*shuffle))
      return print(block(match_by_votes(*shuffle, location_)));
    if (const auto* barrier = stmt.as<Barrier>()) return print_barrier(*barrier);
    if (const auto* product = stmt.as<MatrixMultiply>()) return print_product(*product);
    CudaPrinter::statement(stmt);
  }

  void print_barrier(const Barrier& barrier) {
    if (barrier.span == Barrier::Span::Warp && barrier.threads > kLanes) return invoke("tg::sync_wave");
    if (barrier.span == Barrier::Span::Team && !has_touched_written_) return invoke("tg::sync_shared");
    print_node(barrier);
  }

  /// A unit is instructions side by side along N and one after another along K. B goes first: see target/amd.cpp.
  void print_product(const MatrixMultiply& product) {
    const MatrixUnit& unit = *product.unit;
    const int side_by_side = unit.n / unit.m;
    const int64_t held = span_of(unit.b.registers.value().slot) / side_by_side;
    const auto later = [&](const Element& first, int64_t slots) {
      return place({first.buffer, {first.indices[0] + slots}, true});
    };
    const bool is_halved = span_of(unit.a.registers.value().slot) < held;
    Element left = product.a.start;
    if (is_halved) {
      left = {make_buffer("whole_row", left.buffer->type, Scope::Local, {held}), {0}, true};
      open("");
      print_node(Allocate{left.buffer});
      invoke("tg::join_halves", {place(left), place(product.a.start)});
    }
    for (int64_t slot = 0; slot < held; slot += held / unit.parts) {
      for (int column = 0; column < side_by_side; column++) {
        invoke(text("tg::wave_product<{}, {}>", unit.k / unit.parts, side_by_side),
               {later(product.c, column), later(product.b.start, slot * side_by_side + column), later(left, slot)});
      }
    }
    if (is_halved) close();
  }

  Code spell(const Expr& expr) override {
    const bool is_exact =
        expr->op == Op::Call && expr->function >= Function::ExactAdd && expr->function <= Function::ExactSqrt;
    if (is_exact && expr->type == DType::Float64 && !expr->operands.back().is(0)) {
      throw UnsupportedError(location_, "on {}, float64 can only be rounded to nearest", target_.name)
          .hint("compute in float32");
    }
    return CudaPrinter::spell(expr);
  }

  BufferSet written_;
  /// Until this is set, barriers have nothing but shared memory to order.
  bool has_touched_written_ = false;
};

}  // namespace

void emit_hip(const Program& program, const Target& target, Artifact& artifact, bool line_directives) {
  HipPrinter(program, target).print_program(artifact, line_directives);
}

}  // namespace tegula
