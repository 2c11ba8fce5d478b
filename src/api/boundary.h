// What the sources of the public C++ API share. In them, `tegula::Name` is internal and a bare name is public.
#pragma once

#define TEGULA_IMPLEMENTATION

#include "runtime/executable.h"
#include "support/error.h"
#include "support/report.h"
#include "tegula/language.h"

namespace tegula::v1 {

struct Kernel::State {
  std::unique_ptr<Executable> executable;
  std::string remark;  ///< What its report should end with.
};

namespace detail {

/// The way into the public classes' private parts.
struct Access {
  template <class Public, class Node, class... Rest>
  static Public make(Node node, const Rest&... rest) {
    return Public(std::make_shared<const Node>(std::move(node)), rest...);
  }
  template <class Public, class Part>
  static Public wrap(const Part& part) {
    return Public(part);
  }
  static const auto& node(const auto& value) { return *value.node_; }
  static Location where(const auto& value) { return value.where_; }
  static const auto& bounds(const language::Range& range) { return range.bounds_; }
  static const auto& cell(const language::Variable& variable) { return variable.cell_; }

  using ExprNode = language::Expr::Node;
  using OperandNode = language::Operand::Node;
  using ProgramNode = language::Program::Node;

  static Kernel kernel(std::unique_ptr<Executable> executable, std::string remark = "");
  static tegula::Argument internal(const Argument& argument);
  static tegula::Argument internal(const Tensor& tensor);
  /// New memory with the type, shape and strides of `model`. Its contents, if any, are those of a tensor on the host.
  static Tensor allocate(Tensor model, Device device, const void* contents = nullptr);
};

}  // namespace detail

using detail::Access;

tegula::DType internal(DType type);
tegula::Device internal(Device device);
SourceLocation internal(Location where);

/// Throws the public twin of an error, at `where` unless it has a line already.
[[noreturn]] void rethrow(const tegula::Error& error, Location where);

/// Every public function does its work in this.
template <class Work>
auto guarded(Location where, const Work& work) {
  try {
    return work();
  } catch (const tegula::Error& error) {
    rethrow(error, where);
  }
}

}  // namespace tegula::v1
