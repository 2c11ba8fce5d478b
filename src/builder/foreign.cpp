#include "builder/foreign.h"

#include <algorithm>
#include <cctype>
#include <regex>

#include "builder/scalars.h"
#include "ir/loops.h"
#include "support/source_text.h"

namespace tegula::builder {
namespace {

/// Tegula launches grids and blocks of one axis, so a whole kernel is told its own positions by `tg::enter_kernel`.
/// Its text gets these names for CUDA's, since NVRTC cannot restore a macro that is redefined.
constexpr std::string_view kInnerNames = R"(#define tg_inner__global__ __device__ __forceinline__
#define tg_inner__launch_bounds__(...)
#define tg_innerblockIdx tg::kernel_frame().block
#define tg_innergridDim tg::kernel_frame().grid
#define tg_innerthreadIdx tg::kernel_frame().thread()
#define tg_innerblockDim tg::kernel_frame().threads
)";

void check_symbol(const std::string& symbol, const SourceLocation& where) {
  int depth = 0;
  const auto is_allowed = [&](unsigned char c) {
    depth += c == '<' ? 1 : c == '>' ? -1 : 0;
    const std::string_view marks = depth > 0 ? "_:<>, -*" : "_:>";
    return depth >= 0 && (std::isalnum(c) != 0 || marks.find(static_cast<char>(c)) != std::string_view::npos);
  };
  if (!symbol.empty() && std::ranges::all_of(symbol, is_allowed) && depth == 0 && std::isdigit(symbol[0]) == 0) return;
  throw Error(where, "`{}` is not the name of a function", symbol)
      .hint("define a function with T.import_source, and call it by its name");
}

Foreign::Argument pointer_argument(Builder& builder, const Pointer& pointer) {
  const Buffer& buffer = pointer.start.buffer;
  if (buffer->scope == Scope::Fragment) {
    throw UnsupportedError(builder.where, "the fragment `{}` has no address, as the compiler spreads it over threads",
                           buffer->name)
        .hint("pass its elements by value, or copy it to a T.alloc_local or T.alloc_shared buffer");
  }
  if (bits_of(declared_type(buffer)) < 8) {
    throw UnsupportedError(builder.where, "the elements of `{}` are smaller than a byte, so they have no address",
                           buffer->name)
        .hint("declare it as uint8");
  }
  const Exprs& starts = pointer.start.starts;
  const Element start{buffer, resolve_starts(builder, buffer, starts, Exprs(starts.size(), 1))};
  return {.start = start, .writes = pointer.writes};
}

}  // namespace

Operand moved_start(Builder& builder, Operand operand, size_t dropped, const Expr& offset) {
  Exprs& starts = operand.starts;
  std::fill(starts.end() - static_cast<int64_t>(std::min(dropped, starts.size())), starts.end(), Expr(0));
  Expr carry = as_index(offset, "an offset", builder.where);
  for (size_t axis = starts.size(); axis-- > 0 && !carry.is(0);) {
    const Expr position = apply_binary(Op::Add, starts[axis], carry, builder.where);
    const Expr& extent = operand.buffer->shape[axis];
    starts[axis] = axis == 0 ? position : apply_binary(Op::FloorModulo, position, extent, builder.where);
    carry = apply_binary(Op::FloorDivide, position, extent, builder.where);
  }
  return {operand.buffer, starts, Exprs(starts.size())};
}

void import_source(Builder& builder, const std::string& source) {
  const bool has_one_axis = !builder.in_launch() || builder.thread_extent(0) == builder.launch("a source").threads;
  const std::string code = without_comments(source);
  for (const std::string_view word : identifiers_in(code)) {
    const bool of_blocks = word == "blockIdx" || word == "gridDim";
    if (!of_blocks && (has_one_axis || (word != "threadIdx" && word != "blockDim"))) continue;
    throw UnsupportedError(builder.where, "the imported source reads `{}`, but the compiler numbers {} in its own way",
                           word, of_blocks ? "blocks" : "the threads of several axes")
        .hint("pass the index to the function as an argument");
  }
  builder.add_source(source);
}

Expr call_foreign(Builder& builder, const std::string& symbol,
                  const std::vector<std::variant<Expr, Pointer>>& arguments, std::optional<DType> type) {
  const SourceLocation& where = builder.where;
  builder.launch("T.call_extern");
  check_symbol(symbol, where);
  Foreign call{.symbol = symbol};
  for (const auto& argument : arguments) {
    const auto* pointer = std::get_if<Pointer>(&argument);
    call.arguments.push_back(pointer ? pointer_argument(builder, *pointer)
                                     : Foreign::Argument{std::get<Expr>(argument)});
  }
  if (type) {
    if (bits_of(*type) < 8) throw UnsupportedError(where, "`{}` cannot return {}", symbol, name_of(*type));
    call.result = scratch(builder, "returned", *type);
    // A call whose pointer lies outside its tensor is dropped.
    builder.emit(assign(*call.result, number(0, *type), where));
  }
  builder.emit({call, where});
  return type ? builder.let("result", load(*call.result)) : Expr();
}

void call_source_kernel(Builder& builder, const std::string& source, const std::string& entry) {
  if (const std::string code = without_comments(source); std::ranges::count(identifiers_in(code), entry) == 0) {
    throw Error(builder.where, "the source has no kernel `{}`", entry).hint("give the kernel's name as entry_name");
  }
  const std::regex of_cuda(R"(\b(__global__|__launch_bounds__|blockIdx|gridDim|threadIdx|blockDim)\b)");
  builder.add_source(text("{}{}", kInnerNames, std::regex_replace(source, of_cuda, "tg_inner$1")));
  std::vector<std::variant<Expr, Pointer>> frame;
  for (int axis = 0; axis < 3; ++axis) {
    frame.insert(frame.end(),
                 {builder.block_index(axis), builder.block_extent(axis), Expr(builder.thread_extent(axis))});
  }
  call_foreign(builder, "tg::enter_kernel", frame, std::nullopt);

  // TileLang's order: the tensors by name, then the sizes by name.
  std::multimap<std::pair<bool, std::string>, std::variant<Expr, Pointer>> sorted;
  for (const Parameter& parameter : builder.program().parameters) {
    if (parameter.tensor) sorted.insert({{false, parameter.tensor->name}, Pointer{Operand::whole(parameter.tensor)}});
  }
  for (const Var& symbol : builder.program().symbols) sorted.insert({{true, symbol->name}, Expr(symbol)});
  std::vector<std::variant<Expr, Pointer>> arguments;
  for (const auto& named : sorted) arguments.push_back(named.second);
  call_foreign(builder, entry, arguments, std::nullopt);
}

}  // namespace tegula::builder
