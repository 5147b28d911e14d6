// Threads that help whoever calls. TensorFlow's C API lends none of its own.
//
// They sleep between jobs, since spinning would take the cores from TensorFlow's.

#pragma once

#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "geometry.h"

namespace bayesconv {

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
    Job job{Tasks(taken, count, threads),
            work,
            std::min({count, threads, kMostThreads}) - 1,
            0,
            {},
            {}};
    if (job.wanted > 0) return helpers->share(job);
    work(job.tasks);
  }

 private:
  static constexpr Index kMostThreads = 256;

  struct Job {
    Tasks tasks;
    const Work& work;
    Index wanted, active;
    // The caller's way of rounding, and of flushing tiny numbers to zero.
    std::fenv_t environment;
    std::exception_ptr error;
  };

  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  std::list<Job*> jobs_;
  Index started_ = 0;

  void share(Job& job) {
    std::fegetenv(&job.environment);
    std::unique_lock<std::mutex> lock(mutex_);
    for (; started_ < job.wanted; ++started_) std::thread([this] { help(); }).detach();
    jobs_.push_back(&job);
    posted_.notify_all();
    take_part(job, lock);
    jobs_.remove(&job);
    finished_.wait(lock, [&] { return job.active == 0; });
    if (job.error) std::rethrow_exception(job.error);
  }

  void take_part(Job& job, std::unique_lock<std::mutex>& lock) {
    std::exception_ptr error;
    ++job.active;
    lock.unlock();
    try {
      job.work(job.tasks);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) job.error = error;
    --job.active;
  }

  void help() {
    auto is_open = [](Job* job) { return job->wanted > 0 && job->tasks.are_left(); };
    for (std::unique_lock<std::mutex> lock(mutex_);;) {
      const auto found = std::find_if(jobs_.begin(), jobs_.end(), is_open);
      if (found == jobs_.end()) {
        posted_.wait(lock);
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
