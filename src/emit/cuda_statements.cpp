// The thread-level statements that CUDA spells in its own way.
#include <algorithm>

#include "analysis/facts.h"
#include "analysis/shuffles.h"
#include "emit/cuda_printer.h"
#include "ir/visit.h"

namespace tegula {
namespace {

std::string_view spelling_of(Queue queue) {
  return queue == Queue::Loads ? "loads" : queue == Queue::Matrix ? "matrix" : "stores";
}

std::string spelling_of(MemoryOrder order) {
  constexpr const char* kOrders[] = {"Relaxed", "Acquire", "Release", "AcquireRelease", "Sequential"};
  return text("tg::{}", kOrders[static_cast<int>(order)]);
}

std::string spelling_of(Atomic::Kind kind) {
  constexpr const char* kCombiners[] = {"Add", "Max", "Min", "And", "Or"};
  return text("tg::{}", kCombiners[static_cast<int>(kind)]);
}

std::string with_arguments(std::string_view function, const std::vector<std::string>& arguments) {
  return arguments.empty() ? std::string(function) : text("{}<{}>", function, join(arguments));
}

}  // namespace

template <class... Nodes>
bool CudaPrinter::print_any(const Stmt& stmt) {
  return ((stmt.is<Nodes>() && (print_node(*stmt.as<Nodes>()), true)) || ...);
}

void CudaPrinter::statement(const Stmt& stmt) {
  if (stmt.where()) location_ = stmt.where();
  // To unroll one, ptxas 13.0 subtracts the counter from its bound, and miscounts the rounds if that overflows.
  if (stmt.is<While>()) line("#pragma unroll 1");
  if (!print_any<Allocate, Atomic, Shuffle, Print, Assert, Team, Barrier, Arrive, AwaitPhase, Commit, Wait, Fence, Move,
                 BulkMove, MatrixFill, MatrixLoad, MatrixStore, MatrixMultiply, GridDependency, ClusterStep, Send,
                 TensorMove, TensorSpread, FreeTensors>(stmt)) {
    Printer::statement(stmt);
  }
}

void CudaPrinter::invoke(std::string_view function, const std::vector<std::string>& arguments) {
  line(text("{}({});", function, join(arguments)));
}

void CudaPrinter::bind(const Var& variable, std::string_view function, const std::vector<std::string>& arguments) {
  invoke(text("const {} {} = {}", type_name(variable->type), declare(variable), function), arguments);
}

void CudaPrinter::print_node(const Allocate& allocate) {
  const Buffer& buffer = allocate.buffer;
  if (buffer->tiles) return allocate_tiles(buffer);
  const std::string storage = storage_name(buffer->type);
  if (allocate.address) {
    const std::string address = print(allocate.address);
    return line(text("const auto {} = tg::tensor_at<{}>({});", declare(buffer), storage, address));
  }
  const char* start = set_in_some_rounds_.contains(buffer) ? " TG_DEFINED" : "";
  if (is_scalar(buffer)) return line(text("{} {}{};", storage, declare(buffer), start));
  const int64_t count = std::max<int64_t>(storage_bytes(buffer) / bytes_of(buffer->type), 1);
  line(text("alignas(16) tg::Local<{}, {}> {}{};", storage, count, declare(buffer), start));
}

void CudaPrinter::print_node(const Atomic& atomic) {
  std::vector<std::string> options;
  if (atomic.order != MemoryOrder::Relaxed) options.push_back(spelling_of(atomic.order));
  std::vector<std::string> arguments{place(atomic.at)};
  if (atomic.value) arguments.push_back(print(atomic.value));

  std::string_view function = atomic.previous ? "tg::atomic_fetch" : "tg::atomic";
  if (atomic.kind == Atomic::Kind::Load) {
    function = "tg::atomic_load";
  } else if (atomic.kind == Atomic::Kind::Store) {
    if (atomic.previous) internal_error("an atomic store gives no value", location_);
    function = "tg::atomic_store";
  } else {
    options.insert(options.begin(), spelling_of(atomic.kind));
  }
  if (atomic.previous) return bind(atomic.previous, with_arguments(function, options), arguments);
  invoke(with_arguments(function, options), arguments);
}

void CudaPrinter::print_node(const Shuffle& shuffle) {
  if (is_match(shuffle)) return bind(shuffle.result, "tg::match", {print(shuffle.value)});
  if (shuffle.kind == Shuffle::Kind::Ballot) return bind(shuffle.result, "tg::ballot", {print(shuffle.value)});
  constexpr const char* kSuffixes[] = {"_xor", "_up", "_down", ""};
  bind(shuffle.result,
       text("tg::shuffle{}<{}>", kSuffixes[static_cast<int>(shuffle.kind)], type_name(shuffle.value->type)),
       {print(shuffle.value), print(shuffle.lane), text("{}", shuffle.width)});
}

void CudaPrinter::print_node(const Print& output) { invoke("tg::print", {printf_arguments(output)}); }

void CudaPrinter::print_node(const Assert& check) {
  const std::string condition = print(check.condition, Level::Prefix);
  const std::string file = location_ ? *location_.file : "";
  line(text("if (!{}) tg::fail({}, {}, {});", condition, string_literal(check.message), string_literal(file),
            location_.line));
}

// The test of the thread's index is already around it.
void CudaPrinter::print_node(const Team& team) {
  const int group = target_.register_group;
  if (team.registers != 0 && group != 0) {
    if (team.first % group != 0 || team.count % group != 0) {
      internal_error("a team that trades registers is not whole warpgroups", location_);
    }
    const auto first = registers_.begin() + team.first / group;
    if (*first != team.registers) line(text("tg::set_registers<{}, {}>();", *first, team.registers));
    std::fill_n(first, team.count / group, team.registers);
  }
  print(team.body);
}

void CudaPrinter::print_node(const Barrier& barrier) {
  if (barrier.span == Barrier::Span::Warp) return invoke("tg::sync_warp");
  if (barrier.span == Barrier::Span::Grid) return invoke("tg::sync_grid");
  const int threads = barrier.threads == 0 ? launch_->threads : barrier.threads;
  if (barrier.name == 0 && threads == launch_->threads && barrier.waits) return invoke("tg::sync_block");
  // The hardware counts whole warps, also the block's last.
  invoke(barrier.waits ? "tg::sync_team" : "tg::signal_team",
         {text("{}", barrier.name), text("{}", round_up(threads, target_.warp_size))});
}

void CudaPrinter::print_node(const GridDependency& step) {
  invoke(step.kind == GridDependency::Kind::Wait ? "tg::wait_for_last_launch" : "tg::let_next_launch_start");
}

void CudaPrinter::print_node(const ClusterStep& step) {
  if (step.kind == ClusterStep::Kind::Wait) return invoke("tg::wait_for_cluster");
  invoke(text("tg::arrive_in_cluster<{}>", step.kind == ClusterStep::Kind::Arrive ? "tg::Release" : "tg::Relaxed"));
}

void CudaPrinter::print_node(const Send& send) {
  invoke("tg::send", {place(send.to), print(send.value), print(send.block)});
}

std::string CudaPrinter::operand_place(const Element& element) {
  if (!saves_registers_ || element.buffer->scope != Scope::Shared) return place(element);
  Expr common = 0;
  Expr own = 0;
  const std::function<void(const Expr&)> sort_terms = [&](const Expr& term) {
    if (term->op == Op::Add || (term->op == Op::Subtract && term->operands[1].constant())) {
      sort_terms(term->operands[0]);
      return sort_terms(term->op == Op::Add ? term->operands[1] : 0 - term->operands[1]);
    }
    const bool is_own = uses(term, launch_->thread) || uses(term, launch_->warp) || uses(term, launch_->lane);
    (is_own ? own : common) = (is_own ? own : common) + term;
  };
  sort_terms(element.indices.front());
  const std::string start = place({element.buffer, {common}, true});
  return text("tg::afresh({}, {})", start, print(own));
}

void CudaPrinter::print_node(const Arrive& arrive) {
  if (arrive.after_products) return arrive_after_products(arrive);
  if (arrive.after_loads && target_.has(CopyInstruction::Asynchronous))
    return invoke("tg::arrive_after_loads", {operand_place(arrive.barrier)});
  if (arrive.block) {
    if (announcing_sends_.contains(root(arrive.barrier.buffer))) invoke("tg::fence_cluster");
    return invoke("tg::arrive_at", {place(arrive.barrier), print(arrive.block)});
  }
  std::vector<std::string> options;
  if (arrive.bytes != 0 || !arrive.counts) options.push_back(text("{}", arrive.bytes));
  if (!arrive.counts) options.emplace_back("false");
  invoke(with_arguments("tg::arrive", options), {operand_place(arrive.barrier)});
}

void CudaPrinter::print_node(const AwaitPhase& await) {
  invoke("tg::await_phase", {operand_place(await.barrier), print(await.parity)});
  if (announcing_sends_.contains(root(await.barrier.buffer))) invoke("tg::fence_cluster");
}

void CudaPrinter::print_node(const Commit& commit) { invoke(text("tg::commit_{}", spelling_of(commit.queue))); }

void CudaPrinter::pin(const std::vector<Buffer>& buffers) {
  BufferSet owners;
  for (const Buffer& buffer : buffers) {
    if (buffer->scope == Scope::Local && !is_scalar(buffer)) owners.insert(root(buffer));
  }
  for (const Buffer& owner : owners) invoke("tg::pin", {name(owner)});
}

void CudaPrinter::print_node(const Wait& wait) {
  const bool needs_results = wait.queue == Queue::Stores && !handed_over_.empty();
  invoke(text("tg::{}_{}<{}>", needs_results ? "finish" : "wait", spelling_of(wait.queue), wait.pending));
  std::vector<Buffer> buffers = wait.reads;
  buffers.insert(buffers.end(), wait.writes.begin(), wait.writes.end());
  pin(buffers);
}

void CudaPrinter::print_node(const Fence& fence) {
  if (fence.kind == Fence::Kind::BeforeSync) return invoke("tg::fence_before_sync");
  if (fence.kind == Fence::Kind::AfterSync) return invoke("tg::fence_after_sync");
  if (fence.kind == Fence::Kind::TensorStores) return invoke("tg::wait_tensor_stores");
  if (fence.kind == Fence::Kind::TensorLoads) {
    invoke("tg::wait_tensor_loads");
    return pin(fence.registers);
  }
  pin(fence.registers);
  if (fence.kind == Fence::Kind::AsyncProxy && sends_) return invoke("tg::fence_cluster_proxy");
  invoke(fence.kind == Fence::Kind::Matrix ? "tg::fence_matrix" : "tg::fence_async_proxy");
}

void CudaPrinter::print_node(const Move& move) {
  const DType type = move.to.buffer->type;
  const int bytes = move.count * bytes_of(type);
  const auto side = [&](const Element& element) {
    return move.instruction == CopyInstruction::Vector ? place(element) : operand_place(element);
  };
  std::vector<std::string> arguments{side(move.to), side(move.from)};
  if (move.valid && !move.valid.is(1)) arguments.push_back(print(move.valid));
  switch (move.instruction) {
    case CopyInstruction::Vector:
      if (!move.adds) return invoke(text("tg::move<{}>", bytes), arguments);
      if (move.count == 1) return invoke("tg::atomic<tg::Add>", {arguments[0], print(load(move.from))});
      return invoke(text("tg::add_vector<{}>", move.count), arguments);
    case CopyInstruction::Asynchronous: return invoke(text("tg::copy_async<{}>", bytes), arguments);
    case CopyInstruction::MatrixLoad: return invoke(text("tg::load_matrices<{}>", bytes / 4), arguments);
    case CopyInstruction::MatrixLoadTransposed:
      return invoke(text("tg::load_matrices<{}, true>", bytes / 4), arguments);
    case CopyInstruction::MatrixStore: return invoke(text("tg::store_matrices<{}>", bytes / 4), arguments);
    case CopyInstruction::MatrixStoreTransposed:
      return invoke(text("tg::store_matrices<{}, true>", bytes / 4), arguments);
    case CopyInstruction::Bulk: internal_error("a bulk copy is not a BulkMove", location_);
  }
}

void CudaPrinter::print_node(const BulkMove& move) {
  if (handed_over_.contains(root(move.tensor))) invoke("tg::fence_global_proxy");
  std::vector<std::string> arguments{place(move.shared)};
  if (move.barrier) arguments.push_back(place(*move.barrier));
  arguments.push_back(map_names_[map_of_.at(&move)]);
  for (const Expr& coordinate : move.corner) arguments.push_back(print(cast(DType::Int32, coordinate)));
  invoke(prelude_.function_for(move), arguments);
}

// Divided here, term by term, the offset stays a sum whose constant part folds into the descriptor.
Expr CudaPrinter::chunk_of(const Element& start) {
  return Facts().simplify(start.indices.front() / (Placement::kChunkBytes / bytes_of(start.buffer->type)));
}

std::string CudaPrinter::factor(const MatrixMultiply::Operand& operand) {
  const Buffer& buffer = operand.start.buffer;
  if (buffer->scope != Scope::Shared) return place(operand.start);
  return text("tg::tile<{}, {}, {}{}>({}, {})", root(buffer)->placement.swizzle_bytes, operand.leading_bytes,
              operand.stride_bytes, operand.k_major ? "" : ", false", pointer(buffer), print(chunk_of(operand.start)));
}

void CudaPrinter::print_node(const MatrixMultiply& product) {
  if (product.c.buffer->tiles) return multiply_tiles(product);
  if (product.c.buffer->scope == Scope::Tensor) return multiply_in_tensor_memory(product);
  std::vector<std::string> arguments{place(product.c), factor(product.a), factor(product.b)};
  if (product.pattern) arguments.push_back(place(*product.pattern));
  for (const Element& word : product.scales) arguments.push_back(place(word));
  if (product.unit->asynchronous) arguments.push_back(print(product.accumulate));
  invoke(prelude_.function_for(product), arguments);
}

}  // namespace tegula
