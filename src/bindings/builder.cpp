// Binds the builder's values: expressions, operands, layouts and the Builder itself.
#include <nanobind/stl/tuple.h>

#include "analysis/reals.h"
#include "bindings/builder_types.h"
#include "bindings/parts.h"
#include "builder/buffers.h"
#include "builder/layouts.h"
#include "builder/returns.h"
#include "builder/scalars.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

bool is_front_end(nb::handle frame) {
  const nb::object name = frame.attr("f_globals").attr("get")("__name__");
  if (!nb::isinstance<nb::str>(name)) return false;
  const auto module = nb::cast<std::string_view>(name);
  return module.starts_with("tegula.language") || module == "tegula.jit.function" || module == "tegula.jit._keys" ||
         module == "tegula.layout";
}

SourceLocation line_of(const nb::str& file, int line) {
  static SourceLocation last;
  const auto bytes = nb::cast<nb::bytes>(file.attr("encode")("utf-8", "backslashreplace"));
  if (!last || *last.file != bytes.c_str()) last.file = std::make_shared<const std::string>(bytes.c_str());
  return {last.file, line};
}

/// The innermost Python line that is not in the front end itself.
SourceLocation user_line() {
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame.is_valid() && !frame.is_none()) {
    if (!is_front_end(frame)) {
      const nb::object line = frame.attr("f_lineno");
      return line_of(nb::str(frame.attr("f_code").attr("co_filename")), line.is_none() ? 0 : nb::cast<int>(line));
    }
    frame = frame.attr("f_back");
  }
  return {};
}

std::vector<Var> as_variables(const Exprs& exprs) {
  std::vector<Var> variables(exprs.size());
  for (size_t index = 0; index < exprs.size(); ++index) static_cast<Expr&>(variables[index]) = exprs[index];
  return variables;
}

/// Element types cross as small integers, so that no other binding of DType can clash with this one.
DType type_with_code(int code) { return static_cast<DType>(code); }

void bind_scalars(nb::module_& module) {
  module.attr("LANES") = kLanes;
  nb::enum_<Op> operations(module, "Op");
  for (auto code = static_cast<int>(Op::Add); code <= static_cast<int>(Op::Not); ++code) {
    constexpr const char* kNames[] = {
        "Add",        "Subtract", "Multiply", "Divide", "FloorDivide", "FloorModulo", "TruncDivide", "TruncModulo",
        "Min",        "Max",      "Negate",   "BitAnd", "BitOr",       "BitXor",      "BitNot",      "ShiftLeft",
        "ShiftRight", "Equal",    "NotEqual", "Less",   "LessEqual",   "And",         "Or",          "Not"};
    static_assert(std::size(kNames) == static_cast<int>(Op::Not) - static_cast<int>(Op::Add) + 1);
    operations.value(kNames[code - static_cast<int>(Op::Add)], static_cast<Op>(code));
  }
  nb::enum_<Limit>(module, "Limit")
      .value("Lowest", Limit::Lowest)
      .value("Highest", Limit::Highest)
      .value("Infinity", Limit::Infinity);
  nb::class_<Expr>(module, "Expr")
      .def("__str__", [](const Expr& expr) { return to_string(expr); })
      .def_prop_ro("type", [](const Expr& expr) { return name_of(expr->type); })
      .def_prop_ro("reads_memory", [](const Expr& expr) { return expr->reads_memory; })
      .def_prop_ro("constant", [](const Expr& expr) { return expr.constant(); })
      .def_prop_ro(
          "real",
          [](const Expr& expr) { return expr->op == Op::Real ? std::optional(expr->real) : constant_real(expr); })
      .def("same", [](const Expr& a, const Expr& b) { return same(a, b); })
      .def("simplified", [](const Expr& expr) { return Facts().simplify(expr); });

  module.def("type_code", [](std::string_view name) -> std::optional<int> {
    const auto type = dtype_named(name);
    return type ? std::optional(static_cast<int>(*type)) : std::nullopt;
  });
  module.def("bits_of", [](int type) { return bits_of(type_with_code(type)); });
  module.def("integer", [](int64_t value) { return Expr(value); });
  module.def("unsigned", [](uint64_t value) { return integer(static_cast<int64_t>(value), DType::UInt64); });
  module.def("real", [](double value, int type) { return real(value, type_with_code(type)); });
  module.def("boolean", &boolean);
  module.def("variable", [](const std::string& name, int type) -> Expr { return Var(name, type_with_code(type)); });
  module.def("convert", [](const Expr& value, int type) { return convert(value, type_with_code(type)); });
  module.def("choose", [](const Expr& test, const Expr& a, const Expr& b) { return choose(test, a, b, user_line()); });
  module.def("same_bits",
             [](const Expr& value, int type) { return same_bits(value, type_with_code(type), user_line()); });
  module.def("substitute", [](const Expr& expr, const Expr& variable, const Expr& value) {
    return substitute(expr, {{as_variables({variable}).front(), value}});
  });
  module.def("unary", [](Op op, const Expr& value) { return apply_unary(op, value, user_line()); });
  module.def("binary", [](Op op, const Expr& a, const Expr& b) { return apply_binary(op, a, b, user_line()); });
  module.def("function",
             [](std::string_view name, const Exprs& operands) { return apply_function(name, operands, user_line()); });
  module.def("limit", [](int type, Limit limit) { return limit_of(type_with_code(type), limit, user_line()); });
}

void bind_operands(nb::module_& module) {
  using Part = std::tuple<std::optional<Expr>, std::optional<Expr>, bool>;
  nb::class_<Operand>(module, "Operand")
      .def_prop_ro("name", &Operand::name)
      .def("__str__",
           [](const Operand& operand) {
             return to_string(load({operand.buffer, operand.starts}));
           })
      .def_ro("is_whole", &Operand::is_whole)
      .def_prop_ro("scope", [](const Operand& operand) { return static_cast<int>(operand.buffer->scope); })
      .def_prop_ro("is_point", &Operand::is_point)
      .def_prop_ro("shape", &Operand::shape)
      .def_prop_ro("whole", [](const Operand& operand) { return Operand::whole(operand.buffer); })
      .def_ro("starts", &Operand::starts)
      .def_prop_ro("box", &Operand::box)
      .def_prop_ro("strides", [](const Operand& operand) { return strides_of(operand.buffer); })
      .def(
          "subscript",
          [](const Operand& operand, const std::vector<Part>& parts, const Builder* builder) {
            std::vector<Subscript> subscripts;
            for (const auto& [start, stop, is_slice] : parts) {
              subscripts.push_back({start.value_or(Expr()), stop.value_or(Expr()), is_slice});
            }
            return subscript(operand, subscripts, builder, user_line());
          },
          nb::arg("parts"), nb::arg("builder").none());
}

void bind_layouts(nb::module_& module) {
  nb::class_<MemoryLayout>(module, "MemoryLayout")
      .def_ro("shape", &MemoryLayout::shape)
      .def_ro("extents", &MemoryLayout::extents)
      .def("at", [](const MemoryLayout& layout, const Exprs& index) { return layout.at(index, user_line()); });
  module.def("memory_layout", [](const Shape& shape, const Exprs& axes, const Exprs& coordinates) {
    return MemoryLayout::traced(shape, as_variables(axes), coordinates, user_line());
  });
  module.def(
      "swizzled_layout",
      [](const Operand& operand, std::optional<int> bytes) {
        return MemoryLayout::swizzled(operand.buffer, bytes, user_line());
      },
      nb::arg(), nb::arg().none());
  nb::class_<ThreadLayout>(module, "ThreadLayout")
      .def_ro("shape", &ThreadLayout::shape)
      .def_ro("replicas", &ThreadLayout::replicas)
      .def("threads", &ThreadLayout::threads)
      .def("replicated",
           [](const ThreadLayout& layout, int64_t copies) { return layout.replicated(copies, user_line()); })
      .def("repeated",
           [](const ThreadLayout& layout, const Shape& counts, bool on_threads, bool last_axis_fastest) {
             return layout.repeated(counts, on_threads, last_axis_fastest, user_line());
           })
      .def("reshaped",
           [](const ThreadLayout& layout, const Shape& extents) { return layout.reshaped(extents, user_line()); })
      .def("thread_at",
           [](const ThreadLayout& layout, const Exprs& index) { return layout.thread_at(index, user_line()); });
  module.def("thread_layout",
             [](const Shape& shape, int64_t replicas, const Exprs& axes, const Expr& thread, const Exprs& slot) {
               return ThreadLayout::traced(shape, replicas, as_variables(axes), thread, slot, user_line());
             });
}

void bind_program(nb::module_& module) {
  nb::class_<Moment>(module, "Moment").def_ro("changes", &Moment::changes);
  nb::class_<Builder>(module, "Builder")
      .def("__init__", [](Builder* builder, const std::string& name, const nb::str& file,
                          int line) { new (builder) Builder(name, line_of(file, line)); })
      .def("locate", [](Builder& builder) { builder.where = user_line(); })
      .def_prop_ro("in_launch", &Builder::in_launch)
      .def("scalar",
           [](Builder& builder, const std::string& name, int type) -> Expr {
             if (bits_of(type_with_code(type)) < 8) {
               throw UnsupportedError(builder.where, "the scalar `{}` cannot have a 4-bit type", name);
             }
             const Var scalar(name, type_with_code(type));
             builder.add_parameter({.scalar = scalar});
             return scalar;
           })
      .def("finish", &Builder::finish)
      .def("open_launch", &Builder::open_launch)
      .def("close", &close_block)
      .def("bind", &Builder::bind)
      .def("now", &Builder::now)
      .def("as_of", &Builder::as_of)
      .def("thread_extent", &Builder::thread_extent)
      .def("thread_index", &Builder::thread_index)
      .def("flat_thread", [](Builder& builder) -> Expr { return builder.launch("a thread index").thread; })
      .def("blocks",
           [](Builder& builder) {
             const std::vector<Var>& blocks = builder.launch("a block index").blocks;
             return Exprs(blocks.begin(), blocks.end());
           })
      .def("block_extent", &Builder::block_extent)
      .def("block_index", &Builder::block_index);
  module.def("user_line", [] { return user_line().full(); });
}

}  // namespace

}  // namespace tegula::builder

void tegula::bind_builder(nb::module_& module) {
  nb::class_<Program>(module, "Program", "Internal: a traced program.")
      .def_ro("name", &Program::name)
      .def("__str__", [](const Program& program) { return to_string(program); });
  nb::module_ inner = module.def_submodule("builder", "Internal: builds a Program for tegula.language.");
  builder::bind_scalars(inner);
  builder::bind_operands(inner);
  builder::bind_layouts(inner);
  builder::bind_program(inner);
  bind_scaled_gemm(inner);
}
