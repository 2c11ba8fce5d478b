#pragma once

#include <unordered_map>

#include "emit/cuda_prelude.h"
#include "emit/plan.h"
#include "emit/printer.h"
#include "ir/visit.h"
#include "support/artifact.h"
#include "target/target.h"

namespace tegula {

/// Prints a program's launches as CUDA kernels.
///
/// In the simulator a buffer is an object that checks its accesses. So the text only ever indexes a buffer or adds an
/// offset to it, never casts it or takes an element's address, and it writes shared memory through tg::store.
class CudaPrinter : public Printer {
 public:
  CudaPrinter(const Program& program, const Target& target) : program_(program), target_(target) {}

  /// Fills in the artifact's `source`, and each launch's `entry` and `tensor_maps`.
  void print_program(Artifact& artifact, bool line_directives);

 protected:
  // ---- cuda.cpp: a kernel's frame, and its memory.

  virtual std::string prelude_for(std::string_view kernels) const { return prelude_.text_for(kernels, target_); }
  virtual void print_kernel(const Launch& launch, Artifact::Launch& plan);
  void plan_tensor_maps(Artifact::Launch& plan);
  std::vector<std::string> declare_parameters();
  void print_setup();
  std::string pointer(const Buffer& buffer) const override;
  void store_element(const Element& element, const Expr& value) override;
  Code spell(const Expr& expr) override;
  std::string table_qualifiers() const override { return "static __device__ const"; }

  // ---- cuda_statements.cpp

  void statement(const Stmt& stmt) override;
  template <class... Nodes>
  bool print_any(const Stmt& stmt);
  void invoke(std::string_view function, const std::vector<std::string>& arguments = {});
  void bind(const Var& variable, std::string_view function, const std::vector<std::string>& arguments);
  void pin(const std::vector<Buffer>& buffers);
  /// The address of an operand of an instruction that takes shared memory by its address there.
  std::string operand_place(const Element& element);
  /// The 16-byte chunks that lie before a shared element.
  static Expr chunk_of(const Element& start);
  std::string factor(const MatrixMultiply::Operand& operand);
  void print_node(const Allocate& allocate);
  void print_node(const Atomic& atomic);
  void print_node(const Shuffle& shuffle);
  void print_node(const Print& output);
  void print_node(const Assert& check);
  void print_node(const Team& team);
  void print_node(const Barrier& barrier);
  void print_node(const Arrive& arrive);
  void print_node(const AwaitPhase& await);
  void print_node(const GridDependency& step);
  void print_node(const ClusterStep& step);
  void print_node(const Send& send);
  void print_node(const Commit& commit);
  void print_node(const Wait& wait);
  void print_node(const Fence& fence);
  void print_node(const Move& move);
  void print_node(const BulkMove& move);
  void print_node(const MatrixMultiply& product);

  // ---- cuda_tensors.cpp
  void allocate_tensors();
  std::string cell_address(const Element& cell);
  void print_node(const FreeTensors& free);
  void print_node(const TensorMove& move);
  void print_node(const TensorSpread& spread);
  std::string tensor_factor(const MatrixMultiply::Operand& operand);
  void arrive_after_products(const Arrive& arrive);
  void multiply_in_tensor_memory(const MatrixMultiply& product);

  // ---- cuda_wmma.cpp

  void allocate_tiles(const Buffer& array);
  std::string tile(const Element& element);
  void print_node(const MatrixFill& fill);
  void print_node(const MatrixLoad& transfer);
  void print_node(const MatrixStore& transfer);
  void multiply_tiles(const MatrixMultiply& product);

  const Program& program_;
  const Target& target_;
  CudaPrelude prelude_;

  // Of the kernel being printed.
  const Launch* launch_ = nullptr;
  RunningWrites running_;
  Stmt body_;
  std::vector<std::string> map_names_;
  std::unordered_map<const BulkMove*, size_t> map_of_;
  BufferSet handed_over_;  ///< The tensors through which bulk copies and other accesses pass data to each other.
  bool sends_ = false;
  BufferSet announcing_sends_;
  BufferSet set_in_some_rounds_;
  std::vector<int> registers_;    ///< What each thread of each register group has at this point.
  bool saves_registers_ = false;  ///< The user has counted them, and left none for addresses that a loop could keep.
  int sharing_blocks_ = 1;        ///< How many share each product in tensor memory.
  SourceLocation location_;
};

}  // namespace tegula
