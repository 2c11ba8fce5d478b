#include "runtime/export/tree.h"

#include <algorithm>
#include <charconv>

#include "support/error.h"

namespace tegula {
namespace {

using Kind = Tree::Kind;

constexpr int kDeepest = 32;

void append(std::string& out, std::string_view bytes) { (out += text("{}:", bytes.size())) += bytes; }

void append(std::string& out, const Tree& tree) {
  if (tree.kind == Kind::Bytes) return append(out, tree.bytes);
  out += tree.kind == Kind::Integer ? text("i{}", tree.integer) : tree.kind == Kind::List ? "l" : "d";
  std::vector<const Tree*> items;
  for (const Tree& item : tree.items) items.push_back(&item);
  if (tree.kind == Kind::Dictionary) std::ranges::sort(items, {}, &Tree::key);
  for (const Tree* item : items) {
    if (tree.kind == Kind::Dictionary) append(out, item->key);
    append(out, *item);
  }
  out += 'e';
}

class Parser {
 public:
  explicit Parser(std::string_view bytes) : rest_(bytes) {}

  Tree whole() {
    Tree tree = value(0);
    require(rest_.empty(), "bytes follow its end");
    return tree;
  }

 private:
  static void require(bool condition, std::string_view fault) {
    if (!condition) throw Error({}, "{}", fault);
  }

  bool skip(char mark) {
    const bool found = rest_.starts_with(mark);
    if (found) rest_.remove_prefix(1);
    return found;
  }

  int64_t number_before(char mark) {
    int64_t number = 0;
    const auto [end, failure] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    rest_.remove_prefix(end - rest_.data());
    require(failure == std::errc() && skip(mark), "a number is malformed");
    return number;
  }

  std::string bytes() {
    const auto count = static_cast<uint64_t>(number_before(':'));
    require(count <= rest_.size(), "a string passes its end");
    std::string taken(rest_.substr(0, count));
    rest_.remove_prefix(count);
    return taken;
  }

  Tree value(int depth) {
    require(depth < kDeepest, "its values nest too deeply");
    if (skip('i')) return {.integer = number_before('e')};
    Tree tree{.kind = skip('l') ? Kind::List : skip('d') ? Kind::Dictionary : Kind::Bytes};
    if (tree.kind == Kind::Bytes) tree.bytes = bytes();
    while (tree.kind != Kind::Bytes && !skip('e')) {
      std::string key = tree.kind == Kind::Dictionary ? bytes() : "";
      require(tree.kind == Kind::List || tree.items.empty() || tree.items.back().key < key, "fields are out of order");
      tree.items.emplace_back(value(depth + 1)).key = std::move(key);
    }
    return tree;
  }

  std::string_view rest_;
};

}  // namespace

std::string bencode(const Tree& tree) {
  std::string out;
  append(out, tree);
  return out;
}

Tree bdecode(std::string_view bytes) { return Parser(bytes).whole(); }

}  // namespace tegula
