// Bencode: integers, byte strings, lists, and dictionaries with named fields.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tegula {

struct Tree {
  enum class Kind : uint8_t { Integer, Bytes, List, Dictionary };

  Kind kind = Kind::Integer;
  int64_t integer = 0;
  std::string bytes;
  std::vector<Tree> items;
  std::string key;  ///< Of an item of a dictionary.

  /// Whether it is 0, or has nothing in it.
  bool is_blank() const { return integer == 0 && bytes.empty() && items.empty(); }
};

std::string bencode(const Tree& tree);
/// Throws an Error unless the bytes are exactly one value.
Tree bdecode(std::string_view bytes);

}  // namespace tegula
