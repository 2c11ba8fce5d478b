#include "runtime/host_compiler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <system_error>
#include <thread>

#include "runtime/identity.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/interrupt.h"

extern "C" char** environ;  // NOLINT(readability-redundant-declaration): macOS has it in no header.

namespace tegula {
namespace {

constexpr size_t kLongestLog = 4000;

std::string reason_for(int code) { return std::generic_category().message(code); }

bool is_program(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) && access(path.c_str(), X_OK) == 0;
}

/// The paths of the programs called `name`, in the PATH's order.
std::vector<std::string> find_programs(const std::string& name) {
  std::vector<std::string> paths;
  std::istringstream folders(environment("PATH", "/usr/bin:/bin"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::string path = text("{}/{}", folder, name);
    if (!folder.empty() && is_program(path)) paths.push_back(std::move(path));
  }
  return paths;
}

/// The path of the program called `name`; empty if there is none.
std::string find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return is_program(name) ? name : "";
  const std::vector<std::string> paths = find_programs(name);
  return paths.empty() ? "" : paths.front();
}

/// The compiler's path, then any arguments that $CXX gives it ("ccache g++").
std::vector<std::string> find_compiler() {
  const std::string chosen = environment("CXX");
  if (chosen.empty()) {
    for (const char* name : {"c++", "g++", "clang++"}) {
      if (const std::string path = find_program(name); !path.empty()) return {path};
    }
    throw UnsupportedError({},
                           "running a kernel on the host needs a C++ compiler, and the PATH has no c++, g++ or clang++")
        .hint("install one, or name it in the environment variable CXX");
  }
  if (is_program(chosen)) return {chosen};
  std::istringstream words(chosen);
  std::vector<std::string> command;
  for (std::string word; words >> word;) command.push_back(command.empty() ? find_program(word) : word);
  if (command.empty() || command.front().empty()) {
    throw UnsupportedError({}, "the C++ compiler `{}`, named by the environment variable CXX, was not found", chosen);
  }
  return command;
}

/// A folder that only this user can enter. It is removed with the files that it named.
class TemporaryFolder {
 public:
  TemporaryFolder() {
    const std::string parent = environment("TMPDIR", "/tmp");
    path_ = (parent.starts_with('/') ? parent : "./" + parent) + "/tegula-XXXXXX";
    if (mkdtemp(path_.data()) == nullptr) {
      throw Error({}, "cannot make a temporary folder in {}: {}", parent, reason_for(errno))
          .hint("set TMPDIR to a folder that can be written");
    }
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    for (const std::string& file : files_) unlink(file.c_str());
    rmdir(path_.c_str());
  }

  std::string file(std::string_view name) { return files_.emplace_back(text("{}/{}", path_, name)); }

 private:
  std::string path_;
  std::vector<std::string> files_;
};

/// Starts a program, with no shell, in the process group `group`, or in one of its own if that is 0. It reads the
/// descriptor `input`, and all that it prints goes to the file `log`.
pid_t start_program(std::vector<std::string> command, pid_t group, int input, const std::string& log) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (input >= 0) {
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  } else {
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  }
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  posix_spawnattr_setpgroup(&attributes, group);
  pid_t child = 0;
  const int failure = posix_spawn(&child, arguments.front(), &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) throw UnsupportedError({}, "cannot start {} to compile: {}", command[0], reason_for(failure));
  return child;
}

void reap(pid_t child) {
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
}

/// A process group that ends when this process does, whatever ends it. Its leader waits for a pipe to close.
class ProcessGroup {
 public:
  ProcessGroup() {
    if (pipe(ends_.data()) != 0) throw Error({}, "cannot make a pipe: {}", reason_for(errno));
    for (const int end : ends_) fcntl(end, F_SETFD, FD_CLOEXEC);
  }
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  ~ProcessGroup() {
    if (leader_ != 0 && kill(leader_, SIGKILL) == 0) reap(leader_);
    for (const int end : ends_) close(end);
  }

  /// Runs a program in it, and returns its wait status. An interrupt ends the group.
  int run(std::vector<std::string> command, const std::string& log) {
    leader_ = start_program({"/bin/sh", "-c", "read nothing; kill 0"}, 0, ends_[0], log);
    const pid_t child = start_program(std::move(command), leader_, -1, log);
    // Where the process ignores SIGCHLD there is no status to collect, and the missing library reports a failure.
    int status = 0;
    try {
      while (waitpid(child, &status, WNOHANG) == 0) {
        allow_interrupt();
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    } catch (...) {
      kill(-leader_, SIGTERM);  // A compiler then removes its temporary files.
      reap(child);
      throw;
    }
    return status;
  }

 private:
  std::array<int, 2> ends_{};
  pid_t leader_ = 0;
};

std::string start_of_file(const std::string& path) {
  std::string start(kLongestLog, '\0');
  start.resize(std::ifstream(path).read(start.data(), kLongestLog).gcount());
  return start;
}

void write_file(const std::string& path, std::string_view bytes) {
  if (!(std::ofstream(path, std::ios::binary) << bytes << std::flush)) {
    throw Error({}, "cannot write {}: {}", path, reason_for(errno)).hint("set TMPDIR to a folder with free space");
  }
}

}  // namespace

std::string compile_shared_library(std::string_view source, const std::vector<std::string>& flags) {
  std::vector<std::string> command = find_compiler();
  TemporaryFolder folder;
  const std::string input = folder.file("kernel.cpp");
  const std::string output = folder.file("kernel.so");
  const std::string log = folder.file("log");
  write_file(input, source);

  command.insert(command.end(), {"-std=c++20", "-fPIC", "-shared", "-pipe", "-o", output, input});
  command.insert(command.end(), flags.begin(), flags.end());
  const int status = ProcessGroup().run(command, log);
  if (WIFSIGNALED(status))
    throw Error({}, "the C++ compiler {} was stopped by signal {}", command[0], WTERMSIG(status));
  if (status != 0 || access(output.c_str(), F_OK) != 0) {
    throw Error({}, "the C++ compiler {} refused the generated code:\n{}", command[0], start_of_file(log));
  }
  std::ostringstream bytes;
  if (!(bytes << std::ifstream(output, std::ios::binary).rdbuf())) throw Error({}, "cannot read {}", output);
  return bytes.str();
}

SharedLibrary open_shared_library(std::string_view bytes) {
  // The loader takes a path that it has open for the same library, so no two may share one.
  static std::atomic<uint64_t> serial = 0;
  TemporaryFolder folder;
  const std::string path = folder.file(text("kernel{}.so", serial++));
  write_file(path, bytes);
  SharedLibrary library(path);
  if (!library) {
    throw Error({}, "cannot load the compiled kernel: {}", library.failure())
        .hint("if programs may not run from that folder, set TMPDIR to another");
  }
  return library;
}

std::string host_compiler_name() { return join(find_compiler(), " "); }

std::string host_compiler_identity() {
  std::vector<std::string> parts{processor_features()};
  for (const std::string& word : find_compiler()) {
    parts.push_back(file_identity(word));
    // A wrapper, such as ccache, finds the real compiler by its name.
    for (const std::string& path : find_programs(word.substr(word.rfind('/') + 1)))
      parts.push_back(file_identity(path));
  }
  return join(parts, "\n");
}

}  // namespace tegula
