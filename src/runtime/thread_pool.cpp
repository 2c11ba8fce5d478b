#include "runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "support/environment.h"
#include "support/integers.h"
#include "support/interrupt.h"

namespace tegula {
namespace {

constexpr int kMostWorkers = 1024;
/// Kernels keep their tiles in scratch memory, but a thread's default stack is as small as 128 KiB on some systems.
constexpr size_t kStackBytes = size_t{8} << 20;
constexpr std::chrono::milliseconds kQuick(20);
constexpr int64_t kLongestRange = 4096;

struct Job {
  const std::function<void(int64_t, int64_t)>& work;
  int64_t count;
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  int helpers = 0;  ///< Guarded by the pool's mutex.

  /// Takes ranges until none is left. They grow while they are quick, so that taking is rare and an interrupt is still
  /// heeded soon, and shrink towards the end, so that the threads finish together.
  void drain() {
    const auto start = std::chrono::steady_clock::now();
    auto before = start;
    int64_t longest = 1;
    int64_t first = next.load();
    while (first < count) {
      const int64_t last = first + std::clamp<int64_t>((count - first) / (int64_t{4} * worker_count()), 1, longest);
      if (!next.compare_exchange_weak(first, last)) continue;
      try {
        work(first, last);
        const auto now = std::chrono::steady_clock::now();
        const bool was_quick = now - std::exchange(before, now) < kQuick;
        longest = was_quick ? std::min(4 * longest, kLongestRange) : ceil_divide(longest, 2);
        if (now - start > kQuick) allow_interrupt();
      } catch (...) {
        if (!failed.exchange(true)) failure = std::current_exception();
        next = count;
      }
      first = next.load();
    }
  }
};

class Pool {
 public:
  /// A pool is never destroyed: its threads sleep until the process ends, and a forked child simply forgets it.
  static Pool& get() {
    static std::atomic<Pool*> current = nullptr;
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { current = nullptr; });
    Pool* pool = current.load();
    if (pool != nullptr) return *pool;
    auto fresh = std::make_unique<Pool>();
    if (!current.compare_exchange_strong(pool, fresh.get())) return *pool;
    fresh->start();
    return *fresh.release();
  }

  void run(Job& job) {
    std::unique_lock lock(mutex_);
    open_.push_back(&job);
    lock.unlock();
    opened_.notify_all();
    job.drain();
    lock.lock();
    std::erase(open_, &job);
    left_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  /// Threads that cannot start are done without. Signals stay with the program's own threads.
  void start() {
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kStackBytes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    for (int index = 1; index < worker_count(); ++index) {
      pthread_t thread{};
      if (pthread_create(&thread, &attributes, serve, this) != 0) break;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  static void* serve(void* pool) {
    while (true) static_cast<Pool*>(pool)->help();
  }

  void help() {
    std::unique_lock lock(mutex_);
    opened_.wait(lock, [&] { return !open_.empty(); });
    Job* job = open_.front();
    ++job->helpers;
    lock.unlock();
    job->drain();
    lock.lock();
    std::erase(open_, job);
    if (--job->helpers == 0) left_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable opened_;
  std::condition_variable left_;
  std::vector<Job*> open_;
};

int count_workers() {
  const long chosen = std::strtol(environment("TEGULA_THREADS").c_str(), nullptr, 10);
  if (chosen > 0) return static_cast<int>(std::min<long>(chosen, kMostWorkers));
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace

int worker_count() {
  static const int count = count_workers();
  return count;
}

void parallel_for(int64_t count, const std::function<void(int64_t first, int64_t last)>& work) {
  if (count <= 0) return;
  if (count == 1) return work(0, count);
  Job job{.work = work, .count = count};
  worker_count() == 1 ? job.drain() : Pool::get().run(job);
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace tegula
