#pragma once

#include <optional>

#include "ir/visit.h"

namespace tegula {

/// Which value a variable holds at each of its reads, as in static single assignment. An array counts as one
/// variable, whose old value flows into each new one.
class VariableValues {
 public:
  using Held = std::map<Buffer, size_t, BufferOrder>;  ///< For each variable, an index into `values`.

  /// What an Allocate or a Store leaves in a variable, or what it holds where the paths of its `sources` meet.
  struct Value {
    Buffer variable;
    std::vector<size_t> sources;
  };
  /// What one statement does, apart from those inside it.
  struct Step {
    Held reads;
    std::optional<size_t> written;
    std::vector<size_t> meetings;
  };

  VariableValues(const Stmt& body, BufferSet variables) : variables_(std::move(variables)) { follow(body); }

  /// For each value, whether it is one of `wanted` or flows into one.
  std::vector<bool> flowing_into(std::vector<size_t> wanted) const;

  std::vector<Value> values;
  std::vector<Step> steps;  ///< In the order of `walk`.

 private:
  void follow(const Stmt& stmt);
  void follow_sides(const If& branch, const Stmt& stmt);
  size_t add_value(const Buffer& variable, std::vector<size_t> sources = {});
  Held open_meetings(const BufferSet& variables, size_t step);
  void meet(const Held& meetings);
  void hold(const Held& held);

  BufferSet variables_;
  Held held_;
  std::vector<Held> loops_;
};

/// The Local buffers that only loads and stores name, and through no view.
BufferSet plain_locals(const Stmt& body);
/// Those of them that have one element.
BufferSet plain_variables(const Stmt& body);

}  // namespace tegula
