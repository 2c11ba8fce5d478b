#pragma once

#include "emit/printer.h"
#include "ir/visit.h"
#include "support/artifact.h"
#include "target/target.h"

namespace tegula {

/// Prints a program's launches as Metal kernels.
///
/// The simulator turns each `space T*` into a pointer that checks its accesses, and takes indexing for a read. So the
/// text never takes an element's address, and it writes shared memory as `*(buffer + offset) = value`.
class MetalPrinter : public Printer {
 public:
  MetalPrinter(const Program& program, const Target& target);

  void print_kernel(const Launch& launch, Artifact::Launch& plan);
  std::string kernels() const { return finish(); }
  /// Of the assertions printed so far.
  const std::vector<Artifact::Message>& messages() const { return messages_; }

 private:
  // ---- metal.cpp: a kernel's frame, its memory and its expressions.

  std::vector<std::string> declare_parameters(const Stmt& body);
  void print_setup(const Stmt& body);
  /// "device", "const device", "threadgroup" or "thread".
  std::string space_of(const Buffer& buffer) const;
  std::string pointer(const Buffer& buffer) const override;
  std::string foreign_pointer(const Element& element, const std::string& type) override;
  void store_element(const Element& element, const Expr& value) override;
  Code spell(const Expr& expr) override;
  std::string table_qualifiers() const override { return "constant"; }
  void require_type(DType type) const;
  [[noreturn]] void refuse(std::string_view feature, std::string_view instead) const;

  // ---- metal_statements.cpp

  void statement(const Stmt& stmt) override;
  void bind(const Var& variable, const std::string& value);
  void print_assert(const Assert& check);
  void print_atomic(const Atomic& atomic);
  /// An atomic on the 32-bit word that holds the element, by comparing and exchanging.
  void print_exchange_loop(const Atomic& atomic);
  void print_shuffle(const Shuffle& shuffle);
  void print_barrier(const Barrier& barrier);
  void print_move(const Move& move);
  void print_product(const MatrixMultiply& product);

  const Program& program_;
  const Target& target_;
  std::vector<Artifact::Message> messages_;

  // Of the kernel being printed.
  const Launch* launch_ = nullptr;
  BufferSet written_;
  SourceLocation location_;
};

}  // namespace tegula
