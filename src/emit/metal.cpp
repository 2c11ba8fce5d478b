// A Metal kernel's frame, its memory and its expressions. The instructions are in metal_statements.cpp.
#include "emit/metal.h"

#include "analysis/effects.h"
#include "emit/metal_printer.h"
#include "emit/plan.h"
#include "ir/traits.h"
#include "runtime/metal/prelude.h"

namespace tegula {
namespace {

constexpr size_t kBufferSlots = 31;
constexpr std::string_view kForeignOnMetal =
#include "prelude/metal_foreign.h.inc"
    ;

}  // namespace

void emit_metal(const Program& program, const Target& target, Artifact& artifact) {
  MetalPrinter printer(program, target);
  printer.print_sources(program, kForeignOnMetal);
  for (size_t index = 0; index < program.launches.size(); index++) {
    printer.print_kernel(program.launches[index], artifact.launches[index]);
  }
  artifact.source = metal::with_prelude(printer.kernels());
  artifact.messages = printer.messages();
  if (artifact.messages.empty()) return;
  const Formula one = formula_of(1, program);
  artifact.workspaces.push_back(
      {.name = "failure", .type = DType::UInt32, .written = true, .shape = {one}, .strides = {one}});
}

MetalPrinter::MetalPrinter(const Program& program, const Target& target) : program_(program), target_(target) {
  for (const char* word : {"as_type", "mpp", "global", "local", "generic", "pipe", "vec_step"}) reserve(word);
}

void MetalPrinter::refuse(std::string_view feature, std::string_view instead) const {
  throw UnsupportedError(location_, "{} has no {}", target_.name, feature).hint(std::string(instead));
}

void MetalPrinter::require_type(DType type) const {
  if (type == DType::Float64) refuse("float64", "use float32");
}

void MetalPrinter::print_kernel(const Launch& launch, Artifact::Launch& plan) {
  launch_ = &launch;
  location_ = launch.where;
  written_ = effects_of(launch.body).writes;
  plan.entry = fresh(launch.name.empty() ? program_.name + "_kernel" : launch.name);
  line("");
  locate(launch.where);
  enter_scope();
  open(text("[[max_total_threads_per_threadgroup({})]] kernel void {}(\n    {})", launch.threads, plan.entry,
            join(declare_parameters(launch.body), ",\n    ")));
  print_setup(launch.body);
  print(launch.body);
  close();
  leave_scope();
}

std::vector<std::string> MetalPrinter::declare_parameters(const Stmt& body) {
  // The compiler may move a restricted pointer's accesses across barriers.
  const bool threads_communicate = contains<Atomic>(body) || any_of(body, orders_memory);
  std::vector<std::string> parameters;
  for (const auto& [tensor, scalar] : entry_arguments(program_)) {
    require_type(tensor ? tensor->type : scalar->type);
    const bool aliased = tensor && (tensor->may_overlap || program_.twins == Program::Twins::Here ||
                                    (written_.contains(tensor) && threads_communicate));
    const std::string declaration = tensor ? text("{} {}* {}{}", space_of(tensor), storage_name(tensor->type),
                                                  aliased ? "" : "__restrict ", declare(tensor))
                                           : text("constant {}& {}", type_name(scalar->type), declare(scalar));
    parameters.push_back(text("{} [[buffer({})]]", declaration, parameters.size()));
  }
  if (contains<Assert>(body)) {
    parameters.push_back(text("device metal::atomic_uint* tg_failure [[buffer({})]]", parameters.size()));
  }
  if (parameters.size() > kBufferSlots) {
    refuse(text("room for {} tensors, scalars and dynamic sizes: the limit is {}", parameters.size(), kBufferSlots),
           "pack some into one tensor");
  }
  parameters.insert(parameters.end(),
                    {"uint3 tg_block [[threadgroup_position_in_grid]]",
                     "uint tg_warp [[simdgroup_index_in_threadgroup]]", "uint tg_lane [[thread_index_in_simdgroup]]"});
  return parameters;
}

void MetalPrinter::print_setup(const Stmt& body) {
  if (launch_->shared_bytes > 0) {
    line(text("threadgroup tg::bytes16 tg_memory[{}];", ceil_divide(launch_->shared_bytes, Placement::kChunkBytes)));
  }
  for (const Buffer& buffer : buffers_in(body)) {
    if (buffer->scope != Scope::Shared) continue;
    require_type(buffer->type);
    line(text("const auto {} = tg::tile<{}, {}>(tg_memory + {});", declare(buffer), storage_name(buffer->type),
              storage_bytes(buffer), buffer->offset / Placement::kChunkBytes));
  }
  if (uses(body, launch_->blocks.front())) bind(launch_->blocks.front(), "int(tg_block.x)");
  // Threads are numbered by their simdgroups, which Metal does not promise to fill in order.
  bind(launch_->warp, "int(tg_warp)");
  bind(launch_->lane, "int(tg_lane)");
  if (uses(body, launch_->thread) || contains<Team>(body)) {
    bind(launch_->thread, print(launch_->warp * target_.warp_size + launch_->lane));
  }
}

std::string MetalPrinter::space_of(const Buffer& buffer) const {
  if (buffer->scope == Scope::Global) return written_.contains(root(buffer)) ? "device" : "const device";
  return buffer->scope == Scope::Shared ? "threadgroup" : "thread";
}

std::string MetalPrinter::pointer(const Buffer& buffer) const {
  const std::string storage = storage_name(buffer->type);
  if (!is_scalar(buffer) && storage == storage_name(root(buffer)->type)) return name(buffer);
  return text("(({} {}*){}{})", space_of(buffer), storage, is_scalar(buffer) ? "&" : "", name(buffer));
}

std::string MetalPrinter::foreign_pointer(const Element& element, const std::string& type) {
  const Scope scope = element.buffer->scope;
  return text("({} {}*)({})", scope == Scope::Global ? "device" : space_of(element.buffer), type, place(element));
}

void MetalPrinter::store_element(const Element& element, const Expr& value) {
  if (element.buffer->scope != Scope::Shared) return Printer::store_element(element, value);
  const std::string stored = print(value);
  line(text("*({}) = {};", place(element), stored));
}

Printer::Code MetalPrinter::spell(const Expr& expr) {
  const DType type = expr->type;
  require_type(type);
  if (expr->op == Op::Integer && bits_of(type) == 64) {
    Code literal = Printer::spell(expr);
    literal.text.erase(literal.text.find("ll"), 1);
    return literal;
  }
  if (expr->op == Op::Real && type == DType::Float16) {
    const std::string bits = Printer::spell(expr).text;
    return {text("as_type<half>(tg::u16{})", bits.substr(bits.find('(')))};
  }
  // The others go by way of a double here.
  if (expr->op == Op::Cast && (type == DType::BFloat16 || type == DType::Float8E8M0) &&
      is_integer(expr->operands[0]->type) && bits_of(expr->operands[0]->type) == 32) {
    return {text("tg::to_{}(tg::to_odd(tg::i64({})))", type == DType::BFloat16 ? "bfloat16" : "e8m0",
                 print(expr->operands[0]))};
  }
  if (expr->op != Op::Call) return Printer::spell(expr);
  if (expr->function == Function::Elect) return code(equal(launch_->lane, 0));
  if (expr->function >= Function::ExactAdd && expr->function <= Function::ExactSqrt) {
    if (!expr->operands.back().is(0)) refuse("rounding other than to nearest", "leave the rounding mode out");
    if (expr->function == Function::ExactFma && type != DType::Float32) {
      refuse(text("exactly rounded fma of {}", name_of(type)), "compute in float32");
    }
  }
  return Printer::spell(expr);
}

}  // namespace tegula
