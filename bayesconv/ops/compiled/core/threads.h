// Threads that help whoever calls. TensorFlow's C API lends none of its own.
//
// They join a job only while the callers leave a core free. Waking takes as long as a small job
// does, so they wait a moment for the next one, giving way to any other thread, before they sleep.

#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#ifdef __linux__
#include <pthread.h>
#include <sched.h>
#endif

#include "geometry.h"

namespace bayesconv {

// The most threads that an op may use, and the floats in their vectors.
struct Threads {
  Index count, lanes;

  // Those that are worth waking for one pass over so many floats.
  Index for_floats(Index floats) const { return std::max<Index>(std::min(floats >> 15, count), 1); }
};

// One thread's view of a job's tasks. It takes them in runs, which grow shorter towards the end.
class Tasks {
 public:
  Tasks(std::atomic<Index>& taken, Index count, Index threads)
      : taken_(taken), count_(count), threads_(threads) {}

  bool next(Index& task) {
    if (own_ == end_) {
      const Index run = std::max<Index>((count_ - taken_) / (2 * threads_), 1);
      own_ = taken_.fetch_add(run), end_ = own_ + run;
    }
    return (task = own_++) < count_;
  }

  bool are_left() const { return taken_ < count_; }

 private:
  std::atomic<Index>& taken_;
  const Index count_, threads_;
  Index own_ = 0, end_ = 0;
};

class Helpers {
 public:
  using Work = std::function<void(Tasks)>;

  // Calls `work` on up to `threads` threads, this one included. Any number may call at once.
  static void run(Index count, Index threads, const Work& work) {
    // Never destroyed, since its threads outlive `main`.
    static Helpers* const helpers = new Helpers;
    std::atomic<Index> taken{0};
    Job job{Tasks(taken, count, threads), work, std::min({count, threads, kMostThreads}) - 1};
    if (job.wanted > 0) return helpers->share(job);
    work(job.tasks);
  }

 private:
  static constexpr Index kMostThreads = 256;
  static constexpr std::chrono::microseconds kMoment{50};

  struct Job {
    Tasks tasks;
    const Work& work;
    Index wanted;
    std::atomic<Index> active{0};
    // The caller's way of rounding, and of flushing tiny numbers to zero.
    std::fenv_t environment{};
    std::exception_ptr error{};
    int core = -1;
  };

  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  std::list<Job*> jobs_;
  // The helpers, and the threads that are in a job, callers included.
  Index started_ = 0, working_ = 0;
  std::atomic<Index> posts_{0};
  // The first helper, and the core that it keeps off.
  std::thread::native_handle_type first_{};
  int avoided_ = -1;

  template <typename Condition>
  static void await(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
                    Condition holds) {
    lock.unlock();
    const auto end = std::chrono::steady_clock::now() + kMoment;
    while (!holds() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
    while (!lock.try_lock()) std::this_thread::yield();
    signal.wait(lock, holds);
  }

  // TensorFlow's idle threads spin for a while. With few cores Linux then sees none free, and
  // queues a helper behind the very thread that it is to help.
  void invite([[maybe_unused]] const Job& job) {
#ifdef __linux__
    cpu_set_t cores;
    if (job.core != avoided_ && job.core >= 0 && !sched_getaffinity(0, sizeof cores, &cores)) {
      CPU_CLR(avoided_ = job.core, &cores);
      pthread_setaffinity_np(first_, sizeof cores, &cores);
    }
#endif
    ++posts_, posted_.notify_all();
  }

  void share(Job& job) {
    std::fegetenv(&job.environment);
    std::unique_lock<std::mutex> lock(mutex_);
    for (; started_ < job.wanted; ++started_) {
      std::thread helper([this] { help(); });
      if (started_ == 0) first_ = helper.native_handle();
      helper.detach();
    }
#ifdef __linux__
    job.core = sched_getcpu();
#endif
    jobs_.push_back(&job);
    if (working_ < started_) invite(job);
    take_part(job, lock);
    jobs_.remove(&job);
    if (!jobs_.empty()) invite(*jobs_.front());
    await(finished_, lock, [&] { return job.active == 0; });
    if (job.error) std::rethrow_exception(job.error);
  }

  void take_part(Job& job, std::unique_lock<std::mutex>& lock) {
    std::exception_ptr error;
    ++job.active, ++working_;
    lock.unlock();
    try {
      job.work(job.tasks);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) job.error = error;
    --job.active, --working_;
  }

  void help() {
    auto is_open = [](Job* job) { return job->wanted > 0 && job->tasks.are_left(); };
    for (std::unique_lock<std::mutex> lock(mutex_);;) {
      const auto found = std::find_if(jobs_.begin(), jobs_.end(), is_open);
      if (found == jobs_.end() || working_ > started_) {
        await(posted_, lock, [this, seen = posts_.load()] { return posts_ != seen; });
        continue;
      }
      Job& job = **found;
      --job.wanted;
      std::fesetenv(&job.environment);
      take_part(job, lock);
      finished_.notify_all();
    }
  }
};

}  // namespace bayesconv
