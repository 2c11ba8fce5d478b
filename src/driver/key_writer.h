// What the cache's key and the tuning key share: a program as bytes that are the same in every process.
#pragma once

#include <concepts>
#include <map>
#include <unordered_map>
#include <utility>

#include "driver/encoding.h"
#include "ir/dispatch.h"

namespace tegula {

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

/// A sink for `encode` that knows the IR's classes. `Key` derives from it, and says how the rest is written.
template <class Key>
class KeyWriter {
 public:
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
    if (!stmt) return put("");
    dispatch(stmt, [&](const auto& node) { key().write_statement(node); });
    put(stmt.where());
  }

  template <class Node>
  void write_statement(const Node& node) {
    put(node.kName, node);
  }

  void write(const Layout& layout) {
    put(layout.shape(), layout.first_thread(), layout.threads(), layout.slots(), layout.has_digits(),
        layout.thread_digits(), layout.slot_digits());
    if (!layout.has_digits()) put(layout.table());
  }

  template <class Value>
  std::string key_of(const Value& value) {
    put(value);
    return encoded(definitions_, bytes, variables_.by_age(), buffers_.by_age());
  }

  std::string bytes;

 protected:
  template <class... Values>
  void put(const Values&... values) {
    (encode(key(), values), ...);
  }

  /// Writes the number of the node's definition, 0 for null. Equal nodes have one definition, whether or not they are
  /// shared, so the key grows with the distinct nodes and not with the paths to them.
  template <class Node, class Normalise>
  void write_node(const Node* node, const Normalise& normalise) {
    if (!seen_.contains(node)) {
      Node copy = *node;
      normalise(copy);
      std::string outer = std::exchange(bytes, {});
      put(copy);
      const auto [entry, is_new] = numbers_.try_emplace(std::exchange(bytes, std::move(outer)), numbers_.size() + 1);
      if (is_new) definitions_.emplace_back(entry->first);
      seen_.emplace(node, entry->second);
    }
    put(seen_.at(node));
  }

 private:
  Key& key() { return static_cast<Key&>(*this); }

  Renumbering variables_;
  Renumbering buffers_;
  std::unordered_map<const void*, uint32_t> seen_{{nullptr, 0}};
  std::unordered_map<std::string, uint32_t> numbers_;
  std::vector<std::string_view> definitions_;
};

}  // namespace tegula
