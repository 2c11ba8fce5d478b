#include "driver/program_key.h"

#include <concepts>
#include <map>
#include <unordered_map>
#include <utility>

#include "driver/encoding.h"
#include "ir/dispatch.h"

namespace tegula {
namespace {

/// Variables and buffers are numbered by counters of the whole process. This numbers them as they are met.
class Renumbering {
 public:
  int64_t operator()(int64_t id) { return numbers_.try_emplace(id, std::ssize(numbers_)).first->second; }

  /// The new numbers in the order of the old, on which the order of a simplified sum's terms depends.
  std::vector<int64_t> by_age() const {
    std::vector<int64_t> order;
    order.reserve(numbers_.size());
    for (const auto& [id, number] : numbers_) order.push_back(number);
    return order;
  }

 private:
  std::map<int64_t, int64_t> numbers_;
};

/// A sink for `encode` that knows the IR's classes.
class KeyWriter {
 public:
  explicit KeyWriter(bool locations) : locations_(locations) {}

  template <std::derived_from<Expr> Expression>
  void write(const Expression& expr) {
    write_node(expr.get(), [&](ExprNode& node) {
      node.hash = 0;
      if (node.op == Op::Variable) node.integer = variables_(node.integer);
    });
  }

  void write(const Buffer& buffer) {
    write_node(buffer.get(), [&](BufferNode& node) { node.id = buffers_(node.id); });
  }

  void write(const Stmt& stmt) {
    if (!stmt) return encode(*this, "");
    dispatch(stmt, [&](const auto& node) { encode(*this, std::tie(node.kName, node, stmt.where())); });
  }

  void write(const SourceLocation& where) {
    if (locations_) write_node(where.file.get(), [](std::string&) {});
    if (locations_) encode(*this, where.line);
  }

  void write(const Layout& layout) {
    encode(*this, std::tuple(layout.shape(), layout.first_thread(), layout.threads(), layout.slots(),
                             layout.has_digits(), layout.thread_digits(), layout.slot_digits()));
    if (!layout.has_digits()) encode(*this, layout.table());
  }

  // A key with no locations names a tuning file, which outlives the build. So it has these members and no later ones.
  void write(const Program& program) {
    if (locations_) return encode(*this, members_of(program));
    const Options& options = program.options;
    encode(*this, std::tie(program.name, program.parameters, program.symbols, program.workspaces, program.launches,
                           options.fast_math, options.allow_teams, options.allow_bulk_copies,
                           options.allow_asynchronous_units, options.allow_split_sums, program.assumptions));
  }

  void write(const Launch& launch) {
    if (locations_) return encode(*this, members_of(launch));
    encode(*this, std::tie(launch.blocks, launch.grid, launch.threads, launch.thread, launch.body, launch.order,
                           launch.blocks_per_processor, launch.warp, launch.lane, launch.launched, launch.persistent,
                           launch.workspaces, launch.shared_bytes));
  }

  template <class Value>
  std::string key_of(const Value& value) {
    encode(*this, value);
    return encoded(definitions_, bytes, variables_.by_age(), buffers_.by_age());
  }

  std::string bytes;

 private:
  /// Writes the number of the node's definition, 0 for null. Equal nodes have one definition, whether or not they are
  /// shared, so the key grows with the distinct nodes and not with the paths to them.
  template <class Node, class Normalise>
  void write_node(const Node* node, const Normalise& normalise) {
    if (!seen_.contains(node)) {
      Node copy = *node;
      normalise(copy);
      std::string outer = std::exchange(bytes, {});
      encode(*this, copy);
      const auto [entry, is_new] = numbers_.try_emplace(std::exchange(bytes, std::move(outer)), numbers_.size() + 1);
      if (is_new) definitions_.emplace_back(entry->first);
      seen_.emplace(node, entry->second);
    }
    encode(*this, seen_.at(node));
  }

  bool locations_;
  Renumbering variables_;
  Renumbering buffers_;
  std::unordered_map<const void*, uint32_t> seen_{{nullptr, 0}};
  std::unordered_map<std::string, uint32_t> numbers_;
  std::vector<std::string_view> definitions_;
};

}  // namespace

std::string key_of(const Program& program, bool locations) { return KeyWriter(locations).key_of(program); }

std::string key_of(const Target& target) { return KeyWriter(false).key_of(target); }

}  // namespace tegula
