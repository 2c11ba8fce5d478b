// Structured control flow, barriers, shuffles and messages.
#include <algorithm>

#include "analysis/shuffles.h"
#include "emit/spirv/expand.h"
#include "emit/spirv/writer.h"
#include "ir/loops.h"
#include "support/shader_interface.h"

namespace tegula::spirv {
namespace {

using Control = spv::LoopControlMask;
using Semantics = spv::MemorySemanticsMask;

/// Memory of the runtime's, as a tensor.
Buffer tensor_of(DType type) {
  return changed(make_buffer("log", type, Scope::Global, Shape{1}), [](BufferNode& node) { node.at_address = true; });
}

}  // namespace

template <class... Nodes>
bool Writer::write_any(const Stmt& stmt) {
  return ((stmt.is<Nodes>() && (write(*stmt.as<Nodes>()), true)) || ...);
}

void Writer::statement(const Stmt& stmt) {
  // Nothing here is asynchronous, so there is nothing to wait for.
  if (!stmt || stmt.is<Assume, Commit, Wait, Fence>()) return;
  if (const auto* sequence = stmt.as<Block>()) {
    for (const Stmt& inner : sequence->body) statement(inner);
    return;
  }
  if (stmt.where()) where_ = stmt.where();
  if (stmt.is<Arrive, AwaitPhase>()) {
    throw UnsupportedError(where_, "Vulkan has no barriers with phases").hint("use T.sync_threads, or the target cuda");
  }
  if (const auto* call = stmt.as<Foreign>()) {
    throw UnsupportedError(where_, "Vulkan compiles no source text, so it cannot call `{}`", call->symbol)
        .hint("write the function with T.macro, or use the target cuda, cpu or metal");
  }
  if (!write_any<Let, Allocate, Store, If, For, While, Jump, Atomic, Shuffle, Print, Assert, Team, Barrier, Move,
                 MatrixFill, MatrixLoad, MatrixStore, MatrixMultiply>(stmt)) {
    internal_error("a statement reached an emitter that cannot write it", where_);
  }
}

void Writer::branch(Id condition, const std::function<void()>& then, const std::function<void()>& otherwise) {
  const Id merge = out_.fresh();
  const Id first = out_.fresh();
  const Id second = otherwise ? out_.fresh() : merge;
  out_.write(OpSelectionMerge, {merge, {spv::SelectionControlMask::MaskNone, "None"}});
  out_.write(OpBranchConditional, {condition, first, second});
  out_.begin_block(first);
  then();
  out_.write(OpBranch, {merge});
  if (otherwise) {
    out_.begin_block(second);
    otherwise();
    out_.write(OpBranch, {merge});
  }
  out_.begin_block(merge);
}

void Writer::loop(const Operand& control, const std::function<Id()>& test, const std::function<void()>& body,
                  const std::function<void()>& step) {
  const Id header = out_.fresh(), start = out_.fresh(), inside = out_.fresh(), next = out_.fresh(),
           merge = out_.fresh();
  out_.write(OpBranch, {header});
  out_.begin_block(header);
  out_.write(OpLoopMerge, {merge, next, control});
  out_.write(OpBranch, {start});
  out_.begin_block(start);
  out_.write(OpBranchConditional, {test(), inside, merge});
  out_.begin_block(inside);
  loops_.emplace_back(merge, next);
  body();
  loops_.pop_back();
  out_.write(OpBranch, {next});
  out_.begin_block(next);
  step();
  out_.write(OpBranch, {header});
  out_.begin_block(merge);
}

/// What a loop's body does late comes before what its next iteration does early.
void Writer::look_ahead(const Stmt& body) {
  if (touched_written_ || !loops_.empty() || !contains<Barrier>(body)) return;
  touched_written_ =
      std::ranges::any_of(buffers_in(body), [&](const Buffer& buffer) { return written_.contains(buffer); });
}

void Writer::write(const Let& let) { variables_[let.variable->integer] = value(let.value); }

void Writer::write(const If& choice) {
  const std::function<void()> otherwise = [&] { statement(choice.otherwise); };
  branch(
      value(choice.condition), [&] { statement(choice.then); }, choice.otherwise ? otherwise : nullptr);
}

void Writer::write(const For& counted) {
  look_ahead(counted.body);
  const DType type = counted.variable->type;
  const Expr extent = held(cast(type, counted.extent));
  const Id counter = out_.local_variable(type_of(type));
  out_.write(OpStore, {counter, value(integer(0, type))});
  Operand control(Control::MaskNone, "None");
  if (counted.unroll == 1 || (!target_.shaders.unrolls && counted.unroll != 0)) {
    control = {Control::DontUnroll, "DontUnroll"};
  } else if (counted.unroll == For::kUnrollFully) {
    control = {Control::Unroll, "Unroll"};
    unrolled_.insert(counted.variable->integer);
  }
  const auto test = [&] {
    variables_[counted.variable->integer] = out_.define(OpLoad, type_of(type), {counter});
    return value(counted.variable < extent);
  };
  const auto step = [&] { out_.write(OpStore, {counter, value(counted.variable + integer(1, type))}); };
  loop(
      control, test, [&] { statement(counted.body); }, step);
}

void Writer::write(const While& repeated) {
  look_ahead({repeated, where_});
  loop(
      {Control::MaskNone, "None"}, [&] { return value(repeated.condition); }, [&] { statement(repeated.body); }, [] {});
}

void Writer::write(const Jump& jump) {
  out_.write(OpBranch, {jump.breaks ? loops_.back().first : loops_.back().second});
  out_.begin_block(out_.fresh());
}

void Writer::write(const Team& team) {
  const int size = team.first % target_.warp_size == 0 && team.count % target_.warp_size == 0 ? target_.warp_size : 1;
  const Expr index = size > 1 ? launch_.warp : launch_.thread;
  if (team.count == launch_.threads) return statement(team.body);
  write(If{both(index >= team.first / size, index < (team.first + team.count) / size), team.body});
}

void Writer::write(const Barrier& barrier) {
  if (barrier.span == Barrier::Span::Grid) {
    throw UnsupportedError(where_, "Vulkan cannot make the blocks of a launch wait for each other")
        .hint("end this T.Kernel and start another");
  }
  const bool is_warp = barrier.span == Barrier::Span::Warp;
  if (!is_warp && (!barrier.waits || (barrier.threads != 0 && barrier.threads != launch_.threads))) {
    throw UnsupportedError(where_, "a Vulkan barrier must hold the whole block, but this one has {} threads",
                           barrier.threads);
  }
  // Ordering global memory makes a barrier wait for every load in flight, so it is asked for only where it can matter.
  Semantics semantics =
      Semantics::AcquireRelease | Semantics::WorkgroupMemory | Semantics::MakeAvailable | Semantics::MakeVisible;
  if (touched_written_) semantics = semantics | Semantics::UniformMemory;
  const Id span = scope(is_warp ? spv::Scope::Subgroup : spv::Scope::Workgroup);
  out_.write(OpControlBarrier, {span, span, out_.word(static_cast<uint32_t>(semantics))});
}

void Writer::write(const Shuffle& shuffle) {
  if (is_match(shuffle)) {
    for (const Stmt& step : match_by_votes(shuffle, {})) statement(step);
    return;
  }
  const Id subgroup = scope(spv::Scope::Subgroup);
  const Id word = out_.word_type();
  Id& result = variables_[shuffle.result->integer];
  if (shuffle.kind == Shuffle::Kind::Ballot) {
    out_.require(spv::Capability::GroupNonUniformBallot);
    const Id votes =
        out_.define(OpGroupNonUniformBallot, type_of(Unit{DType::UInt32, 4}), {subgroup, value(shuffle.value)});
    result = out_.define(OpVectorExtractDynamic, word, {votes, value(launch_.lane / kLanes)});
    return;
  }
  out_.require(spv::Capability::GroupNonUniformShuffle);
  const Id source = value(source_of(shuffle, launch_.lane));
  const auto fetch = [&](const Expr& part) {
    const Id fetched =
        out_.define(OpGroupNonUniformShuffle, word, {subgroup, value(cast(DType::UInt32, part)), source});
    return held(fetched, DType::UInt32);
  };
  const Expr bits = held(to_bits(shuffle.value));
  Expr fetched = fetch(bits);
  if (bits->type == DType::UInt64) {
    fetched = joined(cast(bits->type, fetched), shift_left(cast(bits->type, fetch(shift_right(bits, 32))), 32));
  }
  result = value(from_bits(shuffle.value->type, fetched));
}

void Writer::write(const Print& output) {
  Artifact::Message message{output.pieces};
  Exprs words{integer(std::ssize(messages_), DType::UInt64)};
  for (const Expr& shown : output.values) {
    const DType type = shown->type == DType::Float64 || shown->type == DType::UInt64 ? shown->type
                       : is_float(shown->type)                                       ? DType::Float32
                                                                                     : DType::Int64;
    message.values.push_back(type);
    words.push_back(cast(DType::UInt64, to_bits(cast(type, shown))));
  }
  messages_.push_back(std::move(message));

  const Buffer used = tensor_of(DType::UInt32);
  const Buffer records = tensor_of(DType::UInt64);
  addresses_[used] = log_address_ + static_cast<int>(offsetof(MessageLog, used));
  addresses_[records] = log_address_ + static_cast<int>(offsetof(MessageLog, words));
  const Var start("start", DType::UInt32);
  const auto count = static_cast<int>(words.size());
  write(Atomic{Atomic::Kind::Add, {used, {0}, true}, integer(count, DType::UInt32), start});
  Stmts stores;
  for (int index = 0; index < count; ++index)
    stores.push_back(assign({records, {start + index}, true}, words[index], where_));
  write(If{start <= static_cast<int>(MessageLog::kWords) - count, block(stores)});
}

/// The thread goes on, since the others may be waiting for it at a barrier.
void Writer::write(const Assert& check) {
  const std::string place = where_ ? where_.full() + ": " : "";
  messages_.push_back(
      {.pieces = {text("{}assertion failed{}{}", place, check.message.empty() ? "" : ": ", check.message)},
       .fails = true});
  const Buffer failure = tensor_of(DType::UInt32);
  addresses_[failure] = log_address_ + static_cast<int>(offsetof(MessageLog, failure));
  const Atomic report{Atomic::Kind::Store, {failure, {0}, true}, integer(std::ssize(messages_), DType::UInt32)};
  const bool touched = touched_written_;
  write(If{negation(check.condition), {report, where_}});
  touched_written_ = touched;
}

}  // namespace tegula::spirv
