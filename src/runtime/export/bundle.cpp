#include "runtime/export/bundle.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <filesystem>
#include <random>
#include <system_error>

#include "runtime/export/schema.h"
#include "runtime/export/validate.h"

namespace tegula {
namespace {

constexpr std::string_view kMagic = "tegula-kernel ";
constexpr uint64_t kFormat = 1;

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

/// As zlib's.
uint32_t crc32(std::string_view bytes) {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0xedb88320;
  }
  uint32_t sum = UINT32_MAX;
  for (const char byte : bytes) sum = table[(sum ^ byte) & 0xff] ^ sum >> 8;
  return ~sum;
}

void check_path(const std::string& path) {
  if (path.find('\0') != std::string::npos) throw Error({}, "a path cannot hold a null character");
}

/// The file that opening `path` would write, which need not exist yet.
std::string behind_links(const std::string& path) {
  constexpr int kMostLinks = 40;
  std::filesystem::path target = path;
  for (int links = 0; links < kMostLinks; ++links) {
    std::error_code is_no_link;
    const std::filesystem::path next = std::filesystem::read_symlink(target, is_no_link);
    if (is_no_link) return target;
    target = target.parent_path() / next;
  }
  throw Error({}, "cannot write {}: {}", path, std::generic_category().message(ELOOP));
}

/// Stops early in a file of another kind, which may be huge or endless.
std::string read_file(const std::string& path) {
  check_path(path);
  const File file(std::fopen(path.c_str(), "rbe"), std::fclose);
  std::string bytes;
  std::array<char, 1 << 14> piece{};
  while (file && (bytes.empty() || bytes.starts_with(kMagic))) {
    const size_t count = std::fread(piece.data(), 1, piece.size(), file.get());
    if (count == 0) break;
    bytes.append(piece.data(), count);
  }
  if (!file || std::ferror(file.get()) != 0) {
    throw Error({}, "cannot read {}: {}", path, std::generic_category().message(errno));
  }
  return bytes;
}

uint64_t take_number(std::string_view& rest, char ending) {
  uint64_t number = 0;
  const auto [end, failure] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
  rest.remove_prefix(end - rest.data());
  if (failure != std::errc() || !rest.starts_with(ending)) {
    throw Error({}, "its first line is malformed{}",
                rest.substr(0, rest.find('\n')).ends_with('\r') ? ", as if its line ends had been converted" : "");
  }
  rest.remove_prefix(1);
  return number;
}

/// `rest` is all that follows the magic word.
Bundle parse(std::string_view rest) {
  const uint64_t format = take_number(rest, ' ');
  if (format == 0) throw Error({}, "there is no format 0");
  if (format > kFormat) throw UnsupportedError({}, "format {}", format);
  const uint64_t length = take_number(rest, ' ');
  const uint64_t checksum = take_number(rest, '\n');
  if (rest.size() != length) throw Error({}, "it should have {} bytes of contents, but has {}", length, rest.size());
  if (crc32(rest) != checksum) throw Error({}, "its checksum is wrong");
  Bundle bundle = bundle_of(bdecode(rest));
  validate(bundle);
  return bundle;
}

}  // namespace

void write_bundle(const Bundle& bundle, const std::string& path) {
  check_path(path);
  struct stat old {};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) throw Error({}, "cannot write {}: it is a directory or a device", path);
  const std::string target = behind_links(path);
  validate(bundle);
  const std::string contents = bencode(tree_of(bundle));
  const std::string bytes = text("{}{} {} {}\n", kMagic, kFormat, contents.size(), crc32(contents)) + contents;
  const std::string part = text("{}.tegula-{:x}", target.substr(0, target.rfind('/') + 1), std::random_device()());
  const File file(std::fopen(part.c_str(), "wbxe"), std::fclose);
  const bool is_ready = file && (!exists || fchmod(fileno(file.get()), old.st_mode & 0777) == 0);
  if (is_ready && std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() &&
      std::fflush(file.get()) == 0 && std::rename(part.c_str(), target.c_str()) == 0) {
    return;
  }
  const std::string reason = std::generic_category().message(errno);
  if (file) unlink(part.c_str());
  throw Error({}, "cannot write {}: {}", path, reason);
}

Bundle read_bundle(const std::string& path) {
  const std::string bytes = read_file(path);
  if (!bytes.starts_with(kMagic)) {
    throw Error({}, "{} is not an exported kernel", path).hint("a kernel's `save` writes one");
  }
  try {
    return parse(std::string_view(bytes).substr(kMagic.size()));
  } catch (const UnsupportedError& novelty) {
    throw UnsupportedError({}, "{} is from a newer Tegula: this one does not know {}", path, novelty.what())
        .hint("upgrade Tegula, or export the kernel again with this release");
  } catch (const Error& fault) {
    throw Error({}, "{} is damaged: {}", path, fault.what()).hint("copy or export it again");
  }
}

}  // namespace tegula
