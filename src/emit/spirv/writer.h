#pragma once

#include <map>

#include "emit/spirv/assembler.h"
#include "ir/visit.h"
#include "support/artifact.h"
#include "target/target.h"

namespace tegula::spirv {

using enum spv::Op;

/// Writes one launch as an entry point. Integers have no sign in their SPIR-V types; the instructions carry it.
class Writer {
 public:
  Writer(Assembler& out, const Program& program, const Launch& launch, const Target& target,
         std::vector<Artifact::Message>& messages)
      : out_(out), program_(program), launch_(launch), target_(target), messages_(messages), where_(launch.where) {}

  /// Returns the entry point's function.
  Id write_entry(const std::string& name);

 private:
  /// What one access to memory moves: a scalar, or a short vector.
  struct Unit {
    DType type;
    uint32_t lanes = 1;

    uint32_t bytes() const { return lanes * bytes_of(type); }
    /// Unsigned words, or one narrower unsigned integer.
    static Unit of_bytes(int64_t bytes);
  };
  /// A Local buffer: a variable, or an array of cells.
  struct Registers {
    Id variable;
    DType cell;
    bool is_array;
  };

  // ---- spirv.cpp: an entry point's frame.

  void survey();
  void read_arguments();
  void read_indices();
  Id built_in(spv::BuiltIn which, Id type);
  Id global_variable(spv::StorageClass storage, Id type, const Operands& initial = {});
  /// A struct with an explicit layout.
  Id block_type(const std::vector<std::pair<Id, uint32_t>>& members_at_offsets);

  // ---- values.cpp

  Id type_of(DType type);
  Id type_of(const Unit& unit);
  Id value(const Expr& expr);
  /// A variable that stands for something already computed.
  Expr held(Id id, DType type);
  Expr held(const Expr& expr) { return expr->operands.empty() ? expr : held(value(expr), expr->type); }
  Id compute(const Expr& expr);
  Id constant(const Expr& expr);
  Id choose_lazily(const Expr& condition, const Expr& then, const Expr& otherwise);
  Id instruction(const Expr& expr);
  Id conversion(const Expr& expr);
  Id quotient(const Expr& a, const Expr& b);
  Id function(const Expr& expr);
  Id table_entry(const Expr& expr);
  /// Float arithmetic that the driver may not reorder, unless the user asked for fast math.
  Id precise(Id result, bool always = false);

  // ---- memory.cpp

  /// Points at unit number `index` of a global or shared buffer.
  Id pointer(const Buffer& buffer, const Unit& unit, const Expr& index);
  Id pointer_at(const Expr& address, const Unit& unit, bool is_constant = false);
  /// Whether nothing can change a tensor while the launch runs.
  bool is_constant(const Buffer& tensor) const;
  Expr address_of(const Buffer& tensor, const Expr& index, int64_t bytes) const;
  /// The number of the unit of `bits` bits that holds a placed element.
  Expr index_in(const Element& element, int bits);
  /// The operands that end an access to `buffer`.
  Operands access(const Buffer& buffer, uint32_t alignment);
  Id load_memory(const Buffer& buffer, const Unit& unit, const Expr& index);
  void store_memory(const Buffer& buffer, const Unit& unit, const Expr& index, Id stored);
  Id cell(const Registers& registers, const Expr& index);
  Expr load_local(const Buffer& buffer, DType type, const Expr& index);
  void store_local(const Buffer& buffer, const Expr& index, const Expr& stored);
  Expr load_element(const Element& element);
  /// Atomically replaces an element by `change(old)`, through the word that holds it. Returns the old value.
  Expr exchange(const Element& element, MemoryOrder order, const std::function<Expr(const Expr&)>& change);
  Operands atomic_operands(const Buffer& buffer, Id at, MemoryOrder order, bool reads, bool writes);
  void write(const Allocate& allocate);
  void write(const Store& store);
  void write(const Move& move);
  void write(const Atomic& atomic);

  // ---- statements.cpp

  void statement(const Stmt& stmt);
  template <class... Nodes>
  bool write_any(const Stmt& stmt);
  void branch(Id condition, const std::function<void()>& then, const std::function<void()>& otherwise);
  /// Runs `body`, then `step`, for as long as `test` gives true.
  void loop(const Operand& control, const std::function<Id()>& test, const std::function<void()>& body,
            const std::function<void()>& step);
  void look_ahead(const Stmt& body);
  Id scope(spv::Scope which) { return out_.word(static_cast<uint32_t>(which)); }
  void write(const Let& let);
  void write(const If& choice);
  void write(const For& counted);
  void write(const While& repeated);
  void write(const Jump& jump);
  void write(const Team& team);
  void write(const Barrier& barrier);
  void write(const Shuffle& shuffle);
  void write(const Print& output);
  void write(const Assert& check);

  // ---- matrices.cpp

  Id component_type(const Buffer& array);
  Id matrix_type(const Buffer& array);
  void allocate_tiles(const Buffer& array);
  Id tile(const Element& element);
  Id load_tile(const Element& element);
  /// Points at a thread's own element of an array of tiles.
  Id own_element(const Element& element);
  template <class Transfer>
  Operands memory_operands(const Transfer& transfer);
  void write(const MatrixFill& fill);
  void write(const MatrixLoad& transfer);
  void write(const MatrixStore& transfer);
  void write(const MatrixMultiply& product);

  Assembler& out_;
  const Program& program_;
  const Launch& launch_;
  const Target& target_;
  std::vector<Artifact::Message>& messages_;
  SourceLocation where_;

  Operands interface_;  ///< The module's variables that this entry point uses.
  std::unordered_map<int64_t, Id> variables_;
  std::map<Buffer, Expr, BufferOrder> addresses_;
  std::map<Buffer, Registers, BufferOrder> registers_;
  std::unordered_map<uint32_t, Id> shared_views_;    ///< By the type of their elements.
  std::unordered_map<uint32_t, Id> constant_views_;  ///< Likewise.
  std::map<std::vector<int32_t>, Id> tables_;
  Expr log_address_;
  Expr hidden_zero_;  ///< A UInt32 that the driver cannot know to be zero.

  BufferSet written_;          ///< The global tensors that the launch may change.
  BufferSet moved_in_words_;   ///< Local arrays that vector moves fill or drain.
  BufferSet used_by_element_;  ///< Arrays of tiles that are also loaded or stored.
  /// Whether the driver is told which tensors are constant. It then moves their loads past stores and barriers, which
  /// helps, except where they were placed to overlap a matrix unit's work.
  bool loads_may_move_ = true;
  bool touched_written_ = false;  ///< Whether an access to one of `written_` may have run by now.

  /// The nodes of the current expression that have been computed, newest last, so that a shared one is computed once.
  std::unordered_map<const ExprNode*, Id> computed_;
  Exprs computed_order_;
  int depth_ = 0;
  std::set<int64_t> unrolled_;            ///< The variables of the loops that the driver is told to unroll.
  std::vector<std::pair<Id, Id>> loops_;  ///< Where break and continue go.
};

}  // namespace tegula::spirv
