// Whether the contents of a shared buffer or fragment still matter.
#pragma once

#include <map>
#include <unordered_map>

#include "ir/stmt.h"

namespace tegula {

/// The buffer that this Copy, Fill, Parallel or Store sets every element of, as may a For or an If of those; else null.
Buffer overwritten_by(const Stmt& stmt);
/// The buffer that this Fill or Parallel sets wholly to zero; else null.
Buffer cleared_by(const Stmt& stmt);
/// Whether `stmt` may read what `buffer` held before it.
bool reads_old_contents(const Stmt& stmt, const Buffer& buffer);
/// Whether `expr` names a variable that `stmt`, or a statement in it, defines.
bool uses_definitions_of(const Expr& expr, const Stmt& stmt);

/// An index of one body, for many questions: each looks only at the statements that name its buffer.
class Liveness {
 public:
  explicit Liveness(const Stmt& body) { add(body, 0); }

  /// Whether `stmt`, a statement of the body, or anything after it reads or writes `buffer`.
  bool is_used_from(const Stmt& stmt, const Buffer& buffer) const {
    return next_use(positions_.at(stmt.id()), buffer) != SIZE_MAX;
  }
  /// How far a search along `sequence`, a Block of the body, may skip from `index` on and miss no jump and no use of
  /// `buffer`. The sequence's size if no use is left.
  size_t skip(const Stmts& sequence, size_t index, const Buffer& buffer) const;
  /// The statements in `stmt`, itself included, whose own accesses name `buffer`.
  Stmts uses_in(const Stmt& stmt, const Buffer& buffer) const;
  bool jumps_out(const Stmt& stmt) const { return nodes_[positions_.at(stmt.id())].jumps_out; }
  bool reads_old_contents(const Stmt& stmt, const Buffer& buffer) const;
  /// Whether anything may read what `buffer` holds just after `point`. True unless that stands once in the body.
  bool is_live_after(const Stmt& point, const Buffer& buffer) const;

 private:
  /// What may happen first to a buffer's contents. Lost means on every path.
  enum class Fate : uint8_t { Kept, Read, Lost };
  /// Nodes are in program order, each before those inside it, which stop at `end`.
  struct Node {
    Stmt stmt;
    size_t parent = 0, end = 0;
    bool jumps_out = false;
    bool recurs = false;  ///< The same statement stands at a later place too.
  };
  /// Statements of one Block, from `first` up to `stop`, that are known to keep a buffer's contents.
  struct Gap {
    size_t first = 0, stop = 0, last_jump = 0;
  };

  void add(const Stmt& stmt, size_t parent);
  /// The first node from `position` on that names `buffer` itself; SIZE_MAX if there is none.
  size_t next_use(size_t position, const Buffer& buffer) const;
  /// Whether teams signal each other, and one outside `position` reads the buffer. They keep no order of the text.
  bool is_handed_over(size_t position, const Buffer& buffer) const;
  Fate fate(size_t position, const Buffer& buffer) const;
  Fate fate_in_sequence(size_t first, size_t end, const Buffer& buffer, bool& may_jump) const;

  std::vector<Node> nodes_;
  std::unordered_map<const void*, size_t> positions_;  ///< The first of each statement.
  bool any_recurs_ = false;
  bool any_signals_ = false;  ///< To another team, or farther.
  std::map<Buffer, std::vector<size_t>, BufferOrder> uses_;
  std::vector<size_t> jumps_;
  mutable std::map<std::pair<size_t, int64_t>, Gap> gaps_;  ///< The latest for each Block and buffer.
};

}  // namespace tegula
