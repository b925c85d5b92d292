// The one thread pool.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "buffer.h"

namespace kvfork {

// Each thread works through a range of tasks of its own, so that its next task follows its last
// in memory, and then helps with the others' ranges. A job ends when its tasks are done, not
// when every worker has turned up, so a descheduled or (after fork) missing worker costs little.
class Threads {
 public:
  explicit Threads(int count) : count_(count) {
    require(count >= 1 && count <= 1024, "threads must be from 1 to 1024");
    ranges_ = std::make_unique<Range[]>(count);
    try {
      for (int t = 1; t < count; t++) crew_->workers.emplace_back([this, t] { serve(t); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Threads() {
    if (getpid() == owner_) stop();
    else (void)crew_.release();  // A forked child has no workers to join.
  }

  int count() const { return count_; }

  // Calls `body(task, thread)` for every task. One caller at a time.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks <= 1 || count_ == 1) {
      for (int task = 0; task < tasks; task++) body(task, 0);
      return;
    }
    body_ = &body;
    call_ = [](const void* b, int task, int t) { (*static_cast<const Body*>(b))(task, t); };
    for (int t = 0; t < count_; t++) {
      ranges_[t].next.store(int(int64_t(tasks) * t / count_), std::memory_order_relaxed);
      ranges_[t].end = int(int64_t(tasks) * (t + 1) / count_);
    }
    epoch_++;
    if (sleepers_ && getpid() == owner_) wake();
    work(0);
    epoch_++;
    for (int spins = 0; active_; spins++) relax(spins);
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  // Calls `body(row, thread)` for every row, a few rows to a task.
  template <class Body>
  void each_row(int rows, const Body& body) {
    constexpr int kRows = 4;
    run(ceil_div(rows, kRows), [&](int task, int thread) {
      for (int row = task * kRows; row < std::min(rows, (task + 1) * kRows); row++)
        body(row, thread);
    });
  }

 private:
  struct alignas(64) Range {
    std::atomic<int> next{0};
    int end = 0;
  };

  struct Crew {
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable signal;
  };

  // Long enough to span the Python between two steps, short enough not to burn an idle core.
  static constexpr std::chrono::milliseconds kSpin{2};

  static void relax(int spins) { spins < 2000 ? spin_hint() : std::this_thread::yield(); }

  void work(int thread) {
    try {
      for (int i = 0; i < count_; i++) {
        Range& range = ranges_[(thread + i) % count_];
        while (range.next.load(std::memory_order_relaxed) < range.end) {
          const int task = range.next.fetch_add(1, std::memory_order_relaxed);
          if (task < range.end) call_(body_, task, thread);
        }
      }
    } catch (...) {
      std::lock_guard lock(crew_->mutex);
      error_ = std::current_exception();
    }
  }

  void serve(int thread) {
    for (uint64_t seen = 0; await_change(seen);) {
      seen = epoch_;
      if (seen % 2 == 0) continue;
      active_++;
      if (epoch_ == seen) work(thread);
      active_--;
    }
  }

  bool await_change(uint64_t seen) {
    const auto changed = [&] { return epoch_ != seen || stopping_; };
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    for (int spins = 1; !changed(); spins++) {
      relax(spins);
      if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(crew_->mutex);
        sleepers_++;
        crew_->signal.wait(lock, changed);
        sleepers_--;
      }
    }
    return !stopping_;
  }

  void wake() {
    std::lock_guard lock(crew_->mutex);
    crew_->signal.notify_all();
  }

  void stop() {
    stopping_ = true;
    wake();
    for (std::thread& worker : crew_->workers) worker.join();
  }

  const int count_;
  const pid_t owner_ = getpid();
  std::unique_ptr<Range[]> ranges_;
  std::unique_ptr<Crew> crew_ = std::make_unique<Crew>();
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  std::exception_ptr error_;
  alignas(64) std::atomic<uint64_t> epoch_{0};  // Odd while a job is open.
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> active_{0};
  std::atomic<int> sleepers_{0};
};

}  // namespace kvfork
