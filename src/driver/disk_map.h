#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tegula {

/// A map from bytes to bytes in a folder, which any number of one user's threads and processes may share.
///
/// An entry is a file that appears whole, by a rename. It holds a format number, a checksum and its entire key, so what
/// `find` gives is what was stored for that very key; any other file counts as absent.
class DiskMap {
 public:
  /// Makes the folder if need be, for this user alone. Throws Error if that fails, or if it is another user's.
  DiskMap(std::string folder, int64_t most_bytes);
  DiskMap(const DiskMap&) = delete;
  DiskMap& operator=(const DiskMap&) = delete;
  ~DiskMap();

  std::optional<std::string> find(std::string_view key) const;
  /// Adds or replaces an entry, then removes the least recently used until the rest fit. Throws Error if it cannot.
  void put(std::string_view key, std::string_view value) const;

 private:
  void trim() const;

  std::string folder_;
  int64_t most_bytes_;
  int descriptor_;  ///< Files are opened through this, so the folder that was checked is the one that is used.
};

}  // namespace tegula
