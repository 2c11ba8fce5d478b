// A CUDA kernel's frame and its memory. The instructions are in cuda_statements.cpp and cuda_expressions.cpp.
#include "emit/cuda.h"

#include <algorithm>

#include "analysis/effects.h"
#include "emit/cuda_printer.h"
#include "emit/cuda_teams.h"
#include "emit/plan.h"
#include "ir/traits.h"
#include "support/cuda_text.h"

namespace tegula {
namespace {

/// The variables and arrays that only some rounds of a loop set. Unless they start defined, ptxas 13.0
/// takes two that different rounds set by the same instructions for one. A product that comes first defines its sums.
BufferSet set_in_some_rounds(const Stmt& body) {
  BufferSet found, sums;
  const std::function<void(const Stmt&, bool, bool)> visit = [&](const Stmt& stmt, bool in_loop, bool in_branch) {
    const auto* product = stmt.as<MatrixMultiply>();
    if (product && !found.contains(root(product->c.buffer))) sums.insert(root(product->c.buffer));
    if (in_branch && stmt.is<Store, Move>()) found.merge(effects_of(stmt).writes);
    in_branch = in_branch || (in_loop && stmt.is<If>());
    in_loop = in_loop || stmt.is<While>() || (stmt.is<For>() && stmt.as<For>()->unroll != For::kUnrollFully);
    visit_fields(stmt, {.stmt = [&](const Stmt& part) { visit(part, in_loop, in_branch); }});
  };
  if (body) visit(body, false, false);
  std::erase_if(found, [&](const Buffer& buffer) { return sums.contains(buffer); });
  return found;
}

constexpr std::string_view kForeignOnCuda =
#include "prelude/foreign.h.inc"
    ;

int index_of(const Buffer& tensor, const Program& program) {
  const auto parameter = std::ranges::find(program.parameters, tensor, &Parameter::tensor);
  if (parameter != program.parameters.end()) return static_cast<int>(parameter - program.parameters.begin());
  const auto workspace = std::ranges::find(program.workspaces, tensor);
  if (workspace == program.workspaces.end()) internal_error(text("`{}` cannot have a tensor map", tensor->name));
  return static_cast<int>(std::ssize(program.parameters) + (workspace - program.workspaces.begin()));
}

int swizzle_of(const BulkMove& move) { return root(move.shared.buffer)->placement.swizzle_bytes; }

bool share_a_map(const BulkMove& a, const BulkMove& b) {
  return root(a.tensor) == root(b.tensor) && a.tensor->type == b.tensor->type && a.box == b.box && a.adds == b.adds &&
         swizzle_of(a) == swizzle_of(b) && same(a.tensor->shape, b.tensor->shape) &&
         same(strides_of(a.tensor), strides_of(b.tensor));
}

/// The tensors that `body` writes and moves in bulk, unless all it does to them is to store in bulk.
BufferSet handed_over(const Stmt& body) {
  BufferSet in_bulk, otherwise;
  walk(body, [&](const Stmt& stmt) {
    const auto* move = stmt.as<BulkMove>();
    if (move) in_bulk.insert(root(move->tensor));
    for (const Access& access : own_accesses(stmt)) {
      if (!move || access.kind == Access::Kind::Read) otherwise.insert(root(access.buffer));
    }
  });
  const Effects effects = in_bulk.empty() ? Effects() : effects_of(body);
  std::erase_if(in_bulk, [&](const Buffer& tensor) {
    return !effects.clobbers(tensor) || !(otherwise.contains(tensor) || tensor->may_overlap);
  });
  return in_bulk;
}

/// The phase barriers that may tell a block that another has written its shared memory.
BufferSet announcing_sends(const Stmt& body) {
  BufferSet barriers;
  walk(body, [&](const Stmt& stmt) {
    if (const auto* arrival = stmt.as<Arrive>(); arrival && arrival->block)
      barriers.insert(root(arrival->barrier.buffer));
  });
  return barriers;
}

}  // namespace

void emit_cuda(const Program& program, const Target& target, Artifact& artifact, bool line_directives) {
  CudaPrinter(program, target).print_program(artifact, line_directives);
}

void CudaPrinter::print_program(Artifact& artifact, bool line_directives) {
  if (line_directives) use_line_directives();
  print_sources(program_, kForeignOnCuda);
  for (size_t index = 0; index < program_.launches.size(); index++) {
    const Launch& launch = program_.launches[index];
    running_.start(launch);
    print_kernel(launch, artifact.launches[index]);
    running_.add(launch, program_);
  }
  const std::string kernels = finish();
  artifact.source = prelude_for(kernels).append(kKernelsMarker) + kernels;
}

void CudaPrinter::print_kernel(const Launch& launch, Artifact::Launch& plan) {
  launch_ = &launch;
  body_ = branch_on_teams(launch.body, launch, target_.warp_size);
  handed_over_ = handed_over(body_);
  sends_ = contains<Send>(body_);
  announcing_sends_ = sends_ ? announcing_sends(body_) : BufferSet();
  saves_registers_ = !launch.trades.empty() && target_.register_group != 0 && contains<AwaitPhase>(body_);
  registers_.assign(ceil_divide(launch.threads, std::max(target_.register_group, 1)),
                    target_.registers_on_entry(round_up(launch.threads, target_.warp_size) *
                                               std::max(launch.blocks_per_processor, 1)) /
                        Target::kRegisterStep * Target::kRegisterStep);
  plan.entry = fresh(launch.name.empty() ? program_.name + "_kernel" : launch.name);

  line("");
  locate(launch.where);
  line(text("extern \"C\" __global__ void __launch_bounds__({}, {})", launch.threads,
            std::max(launch.blocks_per_processor, 1)));
  enter_scope();
  plan_tensor_maps(plan);
  open(text("{}(\n    {})", plan.entry, join(declare_parameters(), ",\n    ")));
  set_in_some_rounds_ = set_in_some_rounds(body_);
  print_setup();
  // No block's shared memory is reached before it has set up its barriers, or after it has ended.
  const bool is_reached = any_of(body_, reaches_other_blocks);
  const auto meet = [&](ClusterStep::Kind arrival) {
    for (const ClusterStep::Kind kind : {arrival, ClusterStep::Kind::Wait}) print_node(ClusterStep{kind});
  };
  if (is_reached) meet(ClusterStep::Kind::Arrive);
  if (launch.waits_first) print_node(GridDependency{GridDependency::Kind::Wait});
  print(body_);
  if (is_reached) meet(ClusterStep::Kind::ArriveRelaxed);
  close();
  leave_scope();
}

void CudaPrinter::plan_tensor_maps(Artifact::Launch& plan) {
  std::vector<const BulkMove*> distinct;
  map_of_.clear();
  map_names_.clear();
  walk(body_, [&](const Stmt& stmt) {
    const auto* move = stmt.as<BulkMove>();
    if (move == nullptr) return;
    const auto found =
        std::ranges::find_if(distinct, [&](const BulkMove* other) { return share_a_map(*move, *other); });
    map_of_[move] = found - distinct.begin();
    if (found != distinct.end()) return;
    distinct.push_back(move);
    map_names_.push_back(fresh(root(move->tensor)->name + "_map"));
    Artifact::TensorMap& map = plan.tensor_maps.emplace_back();
    map.tensor = index_of(root(move->tensor), program_);
    map.element_bytes = bytes_of(move->tensor->type);
    for (const Expr& extent : move->tensor->shape) map.shape.push_back(formula_of(extent, program_, stmt.where()));
    for (const Expr& stride : strides_of(move->tensor))
      map.strides.push_back(formula_of(stride, program_, stmt.where()));
    map.box = move->box;
    map.of_floats = move->adds;
    map.swizzle_bytes = swizzle_of(*move);
  });
}

std::vector<std::string> CudaPrinter::declare_parameters() {
  const Effects effects = effects_of(body_);
  // The compiler may move a restricted pointer's accesses across barriers and fences.
  const bool threads_communicate = contains<Atomic>(body_) || any_of(body_, orders_memory);
  std::vector<std::string> parameters;
  for (const Parameter& parameter : entry_arguments(program_)) {
    if (!parameter.tensor) {
      parameters.push_back(text("const {} {}", type_name(parameter.scalar->type), declare(parameter.scalar)));
      continue;
    }
    const bool written = effects.writes.contains(parameter.tensor);
    const std::string element = storage_name(parameter.tensor->type);
    const bool is_shared =
        written ? threads_communicate || starts_early(*launch_) : running_.may_change(parameter.tensor);
    const std::string type = parameter.tensor->may_overlap || is_shared || program_.twins == Program::Twins::Here
                                 ? text("Aliased<{}{}>", written ? "" : "const ", element)
                                 : text("{}<{}>", written ? "Output" : "Input", element);
    parameters.push_back(text("tg::{} {}", type, declare(parameter.tensor)));
  }
  for (const std::string& map : map_names_) parameters.push_back("const __grid_constant__ tg::TensorMap " + map);
  return parameters;
}

void CudaPrinter::print_setup() {
  // The shuffle that makes it uniform delays the first load, and only warps that act as one gain by it.
  const bool is_uniform = contains<Team, MatrixMultiply, BulkMove, Shuffle, AwaitPhase>(body_);
  const std::pair<Expr, std::string> indices[] = {
      {launch_->blocks.front(), "blockIdx.x"},
      {launch_->launched, "gridDim.x"},
      {launch_->thread, "threadIdx.x"},
      {launch_->warp, text("tg::warp_index<{}, {}>()", ceil_divide(launch_->threads, target_.warp_size), is_uniform)},
      {launch_->lane, text("threadIdx.x % {}", target_.warp_size)},
  };
  for (const auto& [variable, value] : indices) {
    if (uses(body_, variable)) line(text("const {} {} = {};", type_name(variable->type), declare(variable), value));
  }

  std::vector<Buffer> barriers;
  for (const Buffer& buffer : buffers_in(body_)) {
    if (buffer->scope != Scope::Shared) continue;
    if (buffer->offset < 0) internal_error(text("`{}` has no place in shared memory", buffer->name), buffer->where);
    line(text("const auto {} = tg::shared<{}>({}, {});", declare(buffer), storage_name(buffer->type), buffer->offset,
              storage_bytes(buffer)));
    if (!buffer->arrivals.empty()) barriers.push_back(buffer);
  }

  if (!barriers.empty() || !map_names_.empty()) {
    open("if (threadIdx.x == 0)");
    for (const std::string& map : map_names_) invoke("tg::prefetch", {map});
    for (const Buffer& buffer : barriers) {
      for (size_t index = 0; index < buffer->arrivals.size(); index++) {
        line(text("tg::init_barrier({} + {}, {});", name(buffer), index, buffer->arrivals[index]));
      }
    }
    if (!barriers.empty()) invoke("tg::publish_barriers");
    close();
  }
  if (!barriers.empty()) invoke("tg::sync_block");
  allocate_tensors();
}

std::string CudaPrinter::pointer(const Buffer& buffer) const {
  const std::string storage = storage_name(buffer->type);
  if (is_scalar(buffer)) return text("tg::view<{}>(&{})", storage, name(buffer));
  return storage == storage_name(root(buffer)->type) ? name(buffer) : text("tg::view<{}>({})", storage, name(buffer));
}

void CudaPrinter::store_element(const Element& element, const Expr& value) {
  if (element.buffer->scope != Scope::Shared) return Printer::store_element(element, value);
  invoke("tg::store", {place(element), print(value)});
}

}  // namespace tegula
