#include "driver/disk_map.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <ctime>
#include <random>
#include <system_error>
#include <vector>

#include "driver/encoding.h"
#include "runtime/identity.h"
#include "support/error.h"

namespace tegula {
namespace {

constexpr std::string_view kFormat = "tegula cache 1\n";
constexpr std::string_view kEntryEnding = ".kernel";
constexpr std::string_view kPartEnding = ".part";
/// An unfinished file of this age is from a process that was killed.
constexpr int64_t kAbandonedSeconds = 3600;

/// FNV-1a.
uint64_t checksum(std::string_view bytes) {
  uint64_t sum = 0xcbf29ce484222325;
  for (const char byte : bytes) sum = (sum ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return sum;
}

std::string file_name(std::string_view key) { return text("{:016x}{}", checksum(key), kEntryEnding); }

std::string last_failure() { return std::generic_category().message(errno); }

bool others_may_write(const struct stat& status) { return (status.st_mode & (S_IWGRP | S_IWOTH)) != 0; }

int open_private_folder(const std::string& path) {
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    if (mkdir(path.substr(0, end).c_str(), S_IRWXU) != 0 && end == std::string::npos && errno != EEXIST) {
      throw Error({}, "cannot make the folder {}: {}", path, last_failure());
    }
  }
  const int folder = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) throw Error({}, "cannot open the folder {}: {}", path, last_failure());
  struct stat status {};
  if (fstat(folder, &status) != 0 || status.st_uid != geteuid()) {
    close(folder);
    throw Error({}, "the folder {} belongs to another user, whose code is not to be run", path);
  }
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0) fchmod(folder, status.st_mode & S_IRWXU);
  return folder;
}

/// Calls `read` or `write` until all the bytes have moved.
template <class Transfer, class Byte>
bool transfer_all(const Transfer& transfer, int file, Byte* bytes, size_t count) {
  for (size_t done = 0; done < count;) {
    const ssize_t moved = transfer(file, bytes + done, count - done);
    if (moved == 0 || (moved < 0 && errno != EINTR)) return false;
    done += std::max<ssize_t>(moved, 0);
  }
  return true;
}

/// The contents of a plain file that only this user can have written, which is marked as just used. Else nothing.
std::string read_own_file(int folder, const std::string& name, int64_t most_bytes) {
  const int file = openat(folder, name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (file < 0) return "";
  std::string bytes;
  struct stat status {};
  if (fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == geteuid() && !others_may_write(status) &&
      status.st_size <= most_bytes) {
    bytes.resize(status.st_size);
    if (!transfer_all(read, file, bytes.data(), bytes.size())) bytes.clear();
    futimens(file, nullptr);
  }
  close(file);
  return bytes;
}

}  // namespace

DiskMap::DiskMap(std::string folder, int64_t most_bytes)
    : folder_(std::move(folder)), most_bytes_(most_bytes), descriptor_(open_private_folder(folder_)) {}

DiskMap::~DiskMap() { close(descriptor_); }

std::optional<std::string> DiskMap::find(std::string_view key) const {
  const std::string bytes = read_own_file(descriptor_, file_name(key), most_bytes_);
  const std::string start = std::string(kFormat) + encoded(key);
  if (!bytes.starts_with(start)) return std::nullopt;
  Decoder decoder(std::string_view(bytes).substr(start.size()));
  const auto sum = decoder.next<uint64_t>();
  auto value = decoder.next<std::string>();
  if (!decoder.finished() || sum != checksum(value)) return std::nullopt;
  return value;
}

void DiskMap::put(std::string_view key, std::string_view value) const {
  const std::string bytes = std::string(kFormat) + encoded(key, checksum(value), value);
  const std::string name = file_name(key);
  const std::string part = text("{}.{}-{:x}{}", name, getpid(), std::random_device()(), kPartEnding);
  const int file = openat(descriptor_, part.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  const bool written = file >= 0 && transfer_all(write, file, bytes.data(), bytes.size());
  const bool closed = file >= 0 && close(file) == 0;
  if (!written || !closed || renameat(descriptor_, part.c_str(), descriptor_, name.c_str()) != 0) {
    const std::string reason = last_failure();
    unlinkat(descriptor_, part.c_str(), 0);
    throw Error({}, "cannot write in the folder {}: {}", folder_, reason);
  }
  trim();
}

void DiskMap::trim() const {
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder_.c_str()), closedir);
  if (!listing) return;
  std::vector<std::tuple<int64_t, int64_t, std::string>> entries;  // When last used, size, name.
  int64_t total = 0;
  while (const dirent* found = readdir(listing.get())) {  // NOLINT(concurrency-mt-unsafe): the listing is not shared.
    const std::string name = found->d_name;
    struct stat status {};
    if (fstatat(descriptor_, name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0) continue;
    if (name.ends_with(kEntryEnding)) {
      entries.emplace_back(nanoseconds_modified(status), status.st_size, name);
      total += status.st_size;
    } else if (name.ends_with(kPartEnding) && std::time(nullptr) - status.st_mtime > kAbandonedSeconds) {
      unlinkat(descriptor_, name.c_str(), 0);
    }
  }
  std::ranges::sort(entries);
  for (const auto& [used, bytes, name] : entries) {
    if (total <= most_bytes_) break;
    unlinkat(descriptor_, name.c_str(), 0);
    total -= bytes;
  }
}

}  // namespace tegula
