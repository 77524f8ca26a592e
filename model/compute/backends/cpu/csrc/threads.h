// The thread pool, whose `parallel_for` runs numbered tasks, on the calling thread too.
//
// Each thread starts on its own range of consecutive tasks, so that it reads memory sequentially,
// and then steals what is left of the other threads' ranges. The caller waits only for tasks that
// have started, so a thread that is asleep, or has lost its core to the server process, delays
// nothing.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "vector.h"

// The parallel loops so far, by their number of tasks, which shows how many cores a step could use.
struct PoolStatistics {
  static constexpr int MOST_TASKS = 1024;  // Larger loops count as this.

  struct Loops {
    double count, seconds;
  } by_tasks[MOST_TASKS + 1];
};

class ThreadPool {
 public:
  explicit ThreadPool(int count) : ranges_(count) {
    try {
      for (int self = 1; self < count; self++) workers_.emplace_back([this, self] { worker_loop(self); });
    } catch (const std::system_error&) {
      // The threads that the system did allow will steal the other ranges.
    }
  }

  ~ThreadPool() {
    stopping_ = true;
    wake_workers();
    for (std::thread& worker : workers_) worker.join();
  }

  int count() const { return ranges_.size(); }

  // Calls body(0) to body(tasks - 1), which must not throw, and returns when all have returned.
  template <class Body>
  void parallel_for(int tasks, const Body& body) {
    parallel_for_with_thread(tasks, [&](int task, int) { body(task); });
  }

  // The same with body(task, thread), so that each thread can have its own scratch memory.
  template <class Body>
  void parallel_for_with_thread(int tasks, const Body& body) {
    const int64_t threads = ranges_.size();
    for (int i = 0; i < threads; i++) {
      ranges_[i].next.store(tasks * int64_t(i) / threads, std::memory_order_relaxed);
      ranges_[i].end = tasks * int64_t(i + 1) / threads;
    }
    Job job{&body, [](const void* erased, int task, int self) { (*static_cast<const Body*>(erased))(task, self); }};
    if (tasks <= 1) return work(job, 0);
    const auto began = std::chrono::steady_clock::now();
    job_ = &job;
    wake_workers();
    work(job, 0);
    job_ = nullptr;
    while (!spin_until([&] { return working_ == 0; })) std::this_thread::yield();
    PoolStatistics::Loops& loops = statistics_.by_tasks[std::min(tasks, PoolStatistics::MOST_TASKS)];
    loops.count++;
    loops.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  }

  const PoolStatistics& statistics() const { return statistics_; }

 private:
  // How long an idle thread spins before it sleeps. That bridges the gaps between the calls of one
  // step, in which Python runs from cold caches, but gives up the core between steps.
  static constexpr std::chrono::microseconds SPIN{400};

  static constexpr int MOST_TAKEN = 8;

  struct Job {
    const void* body;
    void (*call)(const void* body, int task, int self);
  };

  struct alignas(64) Range {
    std::atomic<int> next;
    int end;
  };

  template <class Condition>
  static bool spin_until(Condition holds) {
    if (holds()) return true;
    const auto deadline = std::chrono::steady_clock::now() + SPIN;
    while (!holds()) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      relax();
    }
    return true;
  }

  void work(const Job& job, int self) {
    FlushSubnormals flush;
    for (size_t i = 0; i < ranges_.size(); i++) {
      Range& range = ranges_[(self + i) % ranges_.size()];
      for (int left; (left = range.end - range.next) > 0;) {
        // An atomic addition stalls a core that is streaming weights, so a thread takes several tasks at once.
        // It takes fewer towards the range's end, so that the threads finish together.
        const int taken = std::clamp(left / 4, 1, MOST_TAKEN), first = range.next.fetch_add(taken);
        for (int task = first; task < std::min(first + taken, range.end); task++) job.call(job.body, task, self);
      }
    }
  }

  void wake_workers() {
    generation_++;
    if (latest_pool_ != this) latest_pool_ = this;
    if (sleeping_ == 0) return;
    { std::lock_guard<std::mutex> wait_until_it_sleeps(mutex_); }
    wake_.notify_all();
  }

  void worker_loop(int self) {
    for (uint64_t seen = 0; !stopping_;) {
      auto has_news = [&] { return generation_ != seen || stopping_; };
      spin_until([&] { return has_news() || latest_pool_ != this; });
      if (!has_news()) {
        std::unique_lock<std::mutex> lock(mutex_);
        sleeping_++;
        wake_.wait(lock, has_news);
        sleeping_--;
      }
      seen = generation_;
      working_++;  // This comes first, so that `parallel_for` can't return while the job is in use.
      if (const Job* job = job_) work(*job, self);
      working_--;
    }
  }

  // A draft model has a pool of its own on the same cores, so only the pool that ran last may spin.
  static inline std::atomic<const ThreadPool*> latest_pool_{nullptr};

  PoolStatistics statistics_{};
  std::vector<Range> ranges_;
  std::vector<std::thread> workers_;
  std::atomic<const Job*> job_{nullptr};
  std::atomic<uint64_t> generation_{0};
  std::atomic<int> working_{0}, sleeping_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};
