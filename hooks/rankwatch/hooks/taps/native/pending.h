// The operations that have not ended yet, for as long as they go well. One that fails or lingers is handed over
// to Python, where gloo.py and nccl.py have the rules for everything else.
#pragma once

#include <deque>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <typeindex>
#include <unordered_map>

#include "events.h"

namespace rankwatch {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

struct Operation {
  uint16_t lane;
  uint64_t sequence;
  int64_t started_ns;
  uint64_t backend_sequence = 0;
  WorkPtr work;
  FuturePtr future;
  bool waited = false, waited_at_once = false, blocked = false, reported = false;
  bool message = false;
  uint16_t first_lane = 0;  // the first operation of its batch, if it is in one
  uint64_t first_sequence = 0;

  uint8_t batch_flag() const {
    return first_sequence && (first_lane != lane || first_sequence != sequence) ? RING_BATCHED : 0;
  }
};

inline void end_unobserved(Events& events, const Operation& operation) {
  events.end(RING_UNOBSERVED, operation.lane, operation.sequence, operation.backend_sequence, 0, 0);
}

// Of a result future that is complete.
inline bool is_failure(const c10::ivalue::Future& result) {
  return result.hasError() || !result.constValue().isInt() || result.constValue().toInt() != 0;
}

// Freeing a Work frees tensors, which can take the GIL. So operations leave the lock in one of these.
using Operations = c10::SmallVector<Operation, 2>;

// Gloo's, in the order of their calls.
class HostOperations {
 public:
  size_t size() const { return operations_.size(); }
  void add(Operation operation) { operations_.push_back(std::move(operation)); }

  bool begin_wait(const c10d::Work* work) {
    auto found = find(work);
    if (found == operations_.end()) return false;
    found->waited_at_once = !found->waited && now_ns() - found->started_ns < RANKWATCH_AT_ONCE_NS;
    return found->waited = found->blocked = true;
  }

  // After a wait that succeeded.
  bool end_wait(const c10d::Work* work, Events& events, Operations& ended) {
    auto found = find(work);
    if (found == operations_.end()) return false;
    uint8_t flags = found->waited_at_once ? RING_WAITED : future_of(*found) ? 0 : RING_COARSE;
    events.end(RING_END, found->lane, found->sequence, found->backend_sequence, 0, flags);
    ended.push_back(std::move(*found));
    operations_.erase(found);
    return true;
  }

  // True if an end had nobody waiting on it.
  bool sweep(Events& events, Operations& ended) {
    bool found = false;
    take(ended, [&](Operation& each) {
      const FuturePtr& future = future_of(each);
      // With no future and no other holder, nobody can ever learn how it ends.
      if (future ? !future->completed() || future->hasError() : each.work.use_count() > 1) return false;
      uint8_t flags = each.waited_at_once ? RING_WAITED : 0;
      events.end(future ? RING_END : RING_UNOBSERVED, each.lane, each.sequence, each.backend_sequence, 0, flags);
      found = found || (future && !each.blocked);
      return true;
    });
    return found;
  }

  template <typename Test>
  void take(Operations& taken, Test test) {
    for (size_t left = operations_.size(); left > 0; left--, operations_.pop_front()) {
      Operation& each = operations_.front();
      test(each) ? taken.push_back(std::move(each)) : operations_.push_back(std::move(each));
    }
  }

 private:
  std::deque<Operation>::iterator find(const c10d::Work* work) {
    if (!operations_.empty() && operations_.back().work.get() == work) return operations_.end() - 1;
    return std::find_if(operations_.begin(), operations_.end(), [&](auto& each) { return each.work.get() == work; });
  }

  // A Work that has none says so with an exception, which is too slow to ask for twice.
  const FuturePtr& future_of(Operation& operation) {
    const c10d::Work& work = *operation.work;
    if (bool& lacks = lacks_future_[typeid(work)]; !operation.future && !lacks) {
      try {
        operation.future = operation.work->getFuture();
      } catch (const std::exception&) {
        lacks = true;
      }
    }
    return operation.future;
  }

  std::deque<Operation> operations_;
  std::unordered_map<std::type_index, bool> lacks_future_;
};

// The collectives of one NCCL backend, which end in order. Each has its result future, or nothing but a number.
class DeviceQueue {
 public:
  uint64_t finished = 0;  // the highest of the backend's own numbers

  size_t size() const { return operations_.size(); }

  void add(Operation operation) { operations_.push_back(std::move(operation)); }

  bool has_one_without_future() const {
    return std::any_of(operations_.begin(), operations_.end(), [](const Operation& each) { return !each.future; });
  }

  void retire(uint64_t known_finished, Events& events) {
    finished = std::max(finished, known_finished);
    for (const Operation& each : operations_) {
      if (has_result(each) && !has_failed(each)) finished = std::max(finished, each.backend_sequence);
    }
    int64_t now = now_ns();
    for (; !operations_.empty(); operations_.pop_front(), progressed_ns_ = now) {
      const Operation& oldest = operations_.front();
      uint64_t number = oldest.backend_sequence;
      bool overtaken = number && number <= finished;
      if (has_result(oldest) ? !has_failed(oldest) : overtaken) {
        events.end(RING_END, oldest.lane, oldest.sequence, number, 0, RING_COARSE);
      } else if (is_hidden(oldest) && number + RANKWATCH_MAX_HIDDEN <= operations_.back().backend_sequence) {
        end_unobserved(events, oldest);
      } else {
        break;
      }
    }
    for (Operation& each : operations_) {
      if (now - each.started_ns < RANKWATCH_REPORT_NS) break;
      if (!std::exchange(each.reported, true)) {
        events.note(RING_PENDING, each.lane, each.sequence, each.backend_sequence,
                    is_hidden(each) ? RING_END_HIDDEN : each.batch_flag());
      }
    }
  }

  void take_if_troubled(int64_t patience_ns, Operations& taken) {
    if (operations_.empty()) return;
    bool stalled = now_ns() - std::max(progressed_ns_, operations_.front().started_ns) >= patience_ns;
    if (stalled || std::any_of(operations_.begin(), operations_.end(), has_failed)) {
      std::move(operations_.begin(), operations_.end(), std::back_inserter(taken));
      operations_.clear();
    }
  }

 private:
  static bool has_result(const Operation& operation) { return operation.future && operation.future->completed(); }

  static bool has_failed(const Operation& operation) { return has_result(operation) && is_failure(*operation.future); }

  // A synchronous batch is retired before it has run.
  static bool is_hidden(const Operation& operation) { return operation.first_sequence && !operation.future; }

  std::deque<Operation> operations_;
  int64_t progressed_ns_ = 0;
};

}  // namespace rankwatch
