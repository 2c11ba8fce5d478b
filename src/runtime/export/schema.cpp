// The name in the file of each field and each enumerator. Files exist, so a name never changes or changes its meaning.
//
// A field that is 0, false or empty is left out, and one that is missing reads so. Give a new field a meaning in which
// that value is what happened before: old files then stay right, and an old release refuses only files that use it.
//
// docs/export.md describes the container. These are the dictionaries in it:
//
// The file     `outputs` are the indices of out_idx. `editions` has the kernel for each kind of device, best first.
// Edition      `engine` is one of those below. `needs` has words such as Linux-x86_64, AVX2, sm_90a, subgroups-of-32
//              and metal4. `aligned` and `general` are Code, and `refusal` says why there is no general code, if so.
//              `report` and `general_report` are their Reports. `variants` lists code for calls between the two.
// Variant      `code`, its `report`, and the numbers of the aligned code's assumptions that are `waived`.
// Code         `plan` is a Plan, and `binary` is the shared library or the cubin.
// Plan         `name`, `target`, `source`, `spirv`, `assumptions`, and lists of `symbols`, `parameters`, `workspaces`,
//              `launches`, `messages` and `requirements`.
// Symbol       `name` and `type`. `parameter` is the scalar that gives it, or -1 for a size read from the tensors.
//              If it is `unused`, no argument need give it.
// Parameter    `name`, `type` (the language's name), `is_tensor`, `written` and `may_overlap`. `shape` and `strides`
//              are Formulas, in elements. `alignment` is what the address must be a multiple of, if more than an
//              element. An `unused` one may be None. `clashes` are the parameters that must not be the same tensor. A
//              workspace has the same fields.
// Launch       `entry`, `blocks` (a Formula), `threads`, `shared_bytes` and `tensor_maps`. If it is `persistent`, fewer
//              blocks may be launched. If it is `cooperative`, all must be resident. If it `starts_early`, it may
//              overlap the launch before it. `cluster_blocks` consecutive blocks make a cluster.
// Tensor map   `tensor` (counting parameters, then workspaces), `element_bytes`, `shape`, `strides`, `box` and
//              `swizzle_bytes`. If it is `of_floats`, the driver is told that the elements are float32.
// Assumptions  `aligned_parameters` lie at a multiple of 16 bytes. Each of `ranges` is a Formula `value` with `least`,
//              `most` and `multiple_of`. If `distinct`, no output is also another parameter. They are numbered in that
//              order. A call that breaks some runs the variant that waives the fewest others, or else the general code.
// Requirement  A call for which the Formula `condition` is 0 is refused with the `message`.
// Message      What SPIR-V or MSL asks to have printed: `pieces` of text, the types of the `values` between them, and
//              whether it `fails` the call.
// Formula      `steps`, in postfix order. Each has an `op`: constant or symbol, with an `operand`; or add, subtract,
//              multiply, floordiv, floormod, min or max.
// Report       The lists and the log of kernel.report, with each entry's `file` and `line` in its `where`.
//
// An entry point takes each parameter, each size, each workspace's address, and then the launch's tensor maps. How it
// takes them belongs to the engine's name, so a new convention is a new engine:
//
// tasks   `extern "C" const char* entry(const uint64_t* words, int64_t first, int64_t last, void* scratch)` runs those
//         blocks, and gives null or a failed assertion's message. An argument is in the low bytes of its word. The
//         library calls nothing of Tegula's.
// fibers  For a cpu kernel that names its threads. `tegula_connect` is given the table of services in
//         runtime/simulator/prelude/interface.h, which only grows, and `tegula_launchN` runs one thread. The arrays
//         declared in `source` size its stack.
// cuda    Kernel parameters, by value.
// hip     The same. `binary` is a code object.
// vulkan  The push constants of support/shader_interface.h.
// metal   Argument i is [[buffer(i)]]. If there are messages, the last workspace takes the number of the failed one.
#include "runtime/export/schema.h"

#include <algorithm>
#include <utility>

#include "support/members.h"

namespace tegula {
namespace {

using Kind = Tree::Kind;

template <class Value>
struct Tag {};

template <class Member>
struct Field {
  std::string_view name;
  Member member;
};
template <class Member>
constexpr Field<Member> field(std::string_view name, Member member) {
  return {name, member};
}

/// Every member of the struct.
template <class Struct, class... Members>
constexpr auto all(Field<Members Struct::*>... fields) {
  static_assert(sizeof...(fields) == member_count<Struct>(),
                "exported kernels must keep the new member: name it below, and describe it above");
  return std::tuple(fields...);
}

auto fields(Tag<Formula::Step>) {
  return all(field("op", &Formula::Step::op), field("operand", &Formula::Step::operand));
}
auto fields(Tag<Formula>) { return all(field("steps", &Formula::steps)); }
auto fields(Tag<Artifact::Symbol>) {
  using Self = Artifact::Symbol;
  return all(field("name", &Self::name), field("type", &Self::type), field("parameter", &Self::parameter),
             field("unused", &Self::unused));
}
auto fields(Tag<Artifact::Parameter>) {
  using Self = Artifact::Parameter;
  return all(field("name", &Self::name), field("type", &Self::type), field("is_tensor", &Self::is_tensor),
             field("written", &Self::written), field("may_overlap", &Self::may_overlap), field("shape", &Self::shape),
             field("strides", &Self::strides), field("alignment", &Self::alignment), field("unused", &Self::unused),
             field("clashes", &Self::clashes));
}
auto fields(Tag<Artifact::TensorMap>) {
  using Self = Artifact::TensorMap;
  return all(field("tensor", &Self::tensor), field("element_bytes", &Self::element_bytes), field("shape", &Self::shape),
             field("strides", &Self::strides), field("box", &Self::box), field("swizzle_bytes", &Self::swizzle_bytes),
             field("of_floats", &Self::of_floats));
}
auto fields(Tag<Artifact::Launch>) {
  using Self = Artifact::Launch;
  return all(field("entry", &Self::entry), field("blocks", &Self::blocks), field("threads", &Self::threads),
             field("shared_bytes", &Self::shared_bytes), field("persistent", &Self::persistent),
             field("cooperative", &Self::cooperative), field("tensor_maps", &Self::tensor_maps),
             field("starts_early", &Self::starts_early), field("cluster_blocks", &Self::cluster_blocks));
}
auto fields(Tag<Artifact::Assumptions::Range>) {
  using Self = Artifact::Assumptions::Range;
  return all(field("value", &Self::value), field("least", &Self::least), field("most", &Self::most),
             field("multiple_of", &Self::multiple_of));
}
auto fields(Tag<Artifact::Assumptions>) {
  using Self = Artifact::Assumptions;
  return all(field("aligned_parameters", &Self::aligned_parameters), field("ranges", &Self::ranges),
             field("distinct", &Self::distinct));
}
auto fields(Tag<Artifact::Requirement>) {
  return all(field("condition", &Artifact::Requirement::condition), field("message", &Artifact::Requirement::message));
}
auto fields(Tag<Artifact::Message>) {
  using Self = Artifact::Message;
  return all(field("pieces", &Self::pieces), field("values", &Self::values), field("fails", &Self::fails));
}
auto fields(Tag<Artifact>) {
  using Self = Artifact;
  return all(field("name", &Self::name), field("target", &Self::target), field("source", &Self::source),
             field("spirv", &Self::binary), field("messages", &Self::messages), field("symbols", &Self::symbols),
             field("parameters", &Self::parameters), field("workspaces", &Self::workspaces),
             field("launches", &Self::launches), field("assumptions", &Self::assumptions),
             field("requirements", &Self::requirements));
}
auto fields(Tag<Bundle::Code>) {
  return all(field("plan", &Bundle::Code::artifact), field("binary", &Bundle::Code::binary));
}
auto fields(Tag<Bundle::Specialised>) {
  using Self = Bundle::Specialised;
  return all(field("waived", &Self::waived), field("code", &Self::code), field("report", &Self::report));
}
auto fields(Tag<Bundle::Edition>) {
  using Self = Bundle::Edition;
  return all(field("engine", &Self::engine), field("needs", &Self::needs), field("aligned", &Self::aligned),
             field("general", &Self::general), field("refusal", &Self::refusal), field("report", &Self::report),
             field("general_report", &Self::general_report), field("variants", &Self::variants));
}
auto fields(Tag<Bundle>) { return all(field("outputs", &Bundle::outputs), field("editions", &Bundle::editions)); }

// No call depends on the report, so the file need not have all of it.
auto fields(Tag<SourceLocation>) {
  return std::tuple(field("file", &SourceLocation::file), field("line", &SourceLocation::line));
}
auto fields(Tag<Report::Entry>) {
  using Self = Report::Entry;
  return std::tuple(field("where", &Self::where), field("subject", &Self::subject), field("choice", &Self::choice),
                    field("reason", &Self::reason), field("bytes", &Self::bytes));
}
auto fields(Tag<Report::Resources>) {
  using Self = Report::Resources;
  return std::tuple(field("threads", &Self::threads), field("shared_bytes", &Self::shared_bytes),
                    field("registers", &Self::registers), field("spilled_bytes", &Self::spilled_bytes));
}
auto fields(Tag<Report>) {
  return std::tuple(field("gemms", &Report::gemms), field("copies", &Report::copies),
                    field("conversions", &Report::conversions), field("schedule", &Report::schedule),
                    field("launches", &Report::launches), field("compiler_log", &Report::compiler_log),
                    field("call", &Report::call), field("accesses", &Report::accesses),
                    field("skipped", &Report::skipped));
}

template <class Enum>
using Spellings = std::vector<std::pair<Enum, std::string_view>>;

const Spellings<Formula::Op>& words(Tag<Formula::Op>) {
  using enum Formula::Op;
  static const Spellings<Formula::Op> table{
      {Constant, "constant"},    {Symbol, "symbol"},     {Add, "add"},
      {Subtract, "subtract"},    {Multiply, "multiply"}, {FloorDivide, "floordiv"},
      {FloorModulo, "floormod"}, {Min, "min"},           {Max, "max"}};
  return table;
}
const Spellings<Engine>& words(Tag<Engine>) {
  using enum Engine;
  static const Spellings<Engine> table{{Tasks, "tasks"},   {Fibers, "fibers"}, {Cuda, "cuda"},
                                       {Vulkan, "vulkan"}, {Metal, "metal"},   {Hip, "hip"}};
  return table;
}

template <class Value>
concept IsList = std::is_same_v<Value, std::vector<typename Value::value_type>>;
using SharedText = std::shared_ptr<const std::string>;

Tree bytes_tree(std::string_view bytes) { return {.kind = Kind::Bytes, .bytes = std::string(bytes)}; }

template <class Value>
Tree write(const Value& value) {
  if constexpr (std::is_integral_v<Value>) {
    return {.integer = static_cast<int64_t>(value)};
  } else if constexpr (std::is_same_v<Value, std::string>) {
    return bytes_tree(value);
  } else if constexpr (std::is_same_v<Value, SharedText>) {
    return bytes_tree(value ? *value : "");
  } else if constexpr (std::is_same_v<Value, DType>) {
    return bytes_tree(name_of(value));
  } else if constexpr (std::is_enum_v<Value>) {
    for (const auto& [meaning, word] : words(Tag<Value>())) {
      if (meaning == value) return bytes_tree(word);
    }
    internal_error("an enumerator has no word in the format of exported kernels");
  } else if constexpr (IsList<Value>) {
    Tree list{.kind = Kind::List};
    for (const auto& item : value) list.items.push_back(write(item));
    return list;
  } else {
    Tree record{.kind = Kind::Dictionary};
    const auto add = [&](std::string_view name, Tree item) {
      if (!item.is_blank()) record.items.emplace_back(std::move(item)).key = name;
    };
    std::apply([&](auto... each) { (add(each.name, write(value.*each.member)), ...); }, fields(Tag<Value>()));
    return record;
  }
}

/// The field of that name, or a blank.
const Tree& find_field(const Tree& record, std::string_view name) {
  static const Tree blank;
  const auto found = std::ranges::find(record.items, name, &Tree::key);
  return found == record.items.end() ? blank : *found;
}

void require_field(bool condition, std::string_view name) {
  if (!condition) throw Error({}, "the field `{}` has a wrong value", name);
}

[[noreturn]] void refuse_word(std::string_view name, const std::string& word) {
  require_field(!word.empty(), name);
  throw UnsupportedError({}, "the {} `{}`", name, word);
}

template <class Value>
void read(const Tree& tree, std::string_view name, Value& value) {
  const auto expect = [&](Kind kind) { require_field(tree.kind == kind || tree.is_blank(), name); };
  if constexpr (std::is_integral_v<Value>) {
    expect(Kind::Integer);
    value = static_cast<Value>(tree.integer);
    require_field(static_cast<int64_t>(value) == tree.integer, name);
  } else if constexpr (std::is_same_v<Value, std::string>) {
    expect(Kind::Bytes);
    value = tree.bytes;
  } else if constexpr (std::is_same_v<Value, SharedText>) {
    expect(Kind::Bytes);
    value = tree.bytes.empty() ? nullptr : std::make_shared<const std::string>(tree.bytes);
  } else if constexpr (std::is_same_v<Value, DType>) {
    const std::optional<DType> type = dtype_named(tree.bytes);
    if (!type) refuse_word(name, tree.bytes);
    value = *type;
  } else if constexpr (std::is_enum_v<Value>) {
    const Spellings<Value>& known = words(Tag<Value>());
    const auto found = std::ranges::find(known, tree.bytes, &Spellings<Value>::value_type::second);
    if (found == known.end()) refuse_word(name, tree.bytes);
    value = found->first;
  } else if constexpr (IsList<Value>) {
    expect(Kind::List);
    for (const Tree& item : tree.items) read(item, name, value.emplace_back());
  } else {
    expect(Kind::Dictionary);
    const auto read_fields = [&](auto... each) {
      for (const Tree& item : tree.items) {
        if (((item.key != each.name) && ...)) refuse_word("field", item.key);
      }
      (read(find_field(tree, each.name), each.name, value.*each.member), ...);
    };
    std::apply(read_fields, fields(Tag<Value>()));
  }
}

}  // namespace

Tree tree_of(const Bundle& bundle) { return write(bundle); }

Bundle bundle_of(const Tree& tree) {
  Bundle bundle;
  read(tree, "contents", bundle);
  return bundle;
}

}  // namespace tegula
