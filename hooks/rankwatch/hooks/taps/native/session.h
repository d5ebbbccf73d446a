// What the kernel knows of one run: the calls that it has seen, and those that are under way. Nothing here
// touches Python, and nothing that could want the GIL happens under the lock.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "definitions.h"
#include "fingerprint.h"
#include "pending.h"

namespace rankwatch {

// How an operation ends, as in completion.py.
enum class Way { kUnobserved, kOnHost, kOnDevice };

struct Known {
  uint16_t lane;
  uint32_t signature;
  Way way;
  c10d::Backend* counter;  // null if the backend keeps no sequence number
  uint32_t timing_period;  // 0 if no call is timed
};

// Calls that differ from one that Python has taught only in their sizes.
struct Family {
  Known known;
  std::string opening;  // of a signature's line: all but its sizes and its id
  int64_t members;
};

struct Call {
  Known known;
  uint64_t sequence;
  int64_t started_ns;
};

class Session {
 public:
  Session(uint64_t* words, Event* events, char* definitions) : state_(std::in_place, words, events, definitions) {}

  // Runs `action` on the events, unless the session is closed.
  template <typename Action>
  auto write(Action action) -> decltype(action(std::declval<Events&>())) {
    std::lock_guard lock(mutex_);
    if (state_) return action(state_->events);
    return {};
  }

  // On the calling thread. Nothing if the call is Python's to record.
  std::optional<Call> start(uint64_t fingerprint) {
    std::lock_guard lock(mutex_);
    if (!state_) return std::nullopt;
    auto found = state_->known.find(fingerprint);
    if (found == state_->known.end()) return std::nullopt;
    const Known& known = found->second;
    if (known.way != Way::kOnHost && diverted) return std::nullopt;
    if (known.timing_period && is_sampled(state_->events.next_sequence(known.lane), known.timing_period)) {
      return std::nullopt;
    }
    int64_t now = now_ns();
    return Call{known, state_->events.start(known.lane, known.signature, 0, now), now};
  }

  // Null unless the call is new, and the kernel may define its signature.
  std::shared_ptr<const Family> family_of_new(const Fingerprint& print) {
    std::lock_guard lock(mutex_);
    if (!state_ || state_->known.count(print.call)) return nullptr;
    auto found = state_->families.find(print.family);
    if (found == state_->families.end() || (found->second->known.way != Way::kOnHost && diverted)) return nullptr;
    return found->second;
  }

  // `line` lacks only its id. `generation` is from before the family was found.
  void define(const Fingerprint& print, uint64_t generation, Known known, std::string& line) {
    std::lock_guard lock(mutex_);
    if (!state_ || generation != generation_ || !state_->definitions.has_room()) return;
    known.signature = state_->definitions.next_id();
    line.append(",\"id\":").append(std::to_string(known.signature)).append("}]\n");
    if (line.size() > RING_MAX_DEFINITION_BYTES) return;
    state_->definitions.append(line);
    keep(state_->known, print.call, known);
  }

  // `result` is the op's last return value: a Work, which may be null, unless the op has none.
  void issued(const Call& call, const c10::IValue* result) noexcept {
    Operation operation{call.known.lane, call.sequence, call.started_ns};
    Way way = result ? call.known.way : Way::kUnobserved;
    try {
      operation.backend_sequence = call.known.counter ? call.known.counter->getSequenceNumberForGroup() : 0;
      WorkPtr work = way == Way::kUnobserved ? nullptr : result->toCustomClass<c10d::Work>();
      if (way == Way::kOnDevice && work) operation.future = work->getFutureResult();
      if (way == Way::kOnHost && !(operation.work = std::move(work))) way = Way::kUnobserved;
    } catch (const std::exception&) {
      way = Way::kUnobserved;
    }
    std::lock_guard lock(mutex_);
    if (!state_) return;
    state_->events.issued(operation.lane);
    if (way == Way::kOnHost && state_->on_host.size() < RANKWATCH_MAX_IN_FLIGHT) {
      return state_->on_host.add(std::move(operation));
    }
    if (way == Way::kOnDevice && state_->queues[operation.lane].size() < RANKWATCH_MAX_IN_FLIGHT) {
      return state_->queues[operation.lane].add(std::move(operation));
    }
    uint8_t kind = result ? RING_UNOBSERVED : RING_END;
    state_->events.end(kind, operation.lane, operation.sequence, operation.backend_sequence, 0, 0);
  }

  bool begin_wait(const c10d::Work* work) {
    std::lock_guard lock(mutex_);
    return state_ && state_->on_host.begin_wait(work);
  }

  bool end_wait(const c10d::Work* work) {
    Operations ended;
    std::lock_guard lock(mutex_);
    return state_ && state_->on_host.end_wait(work, state_->events, ended);
  }

  // What Python teaches.

  uint64_t generation() const { return generation_; }

  // `generation` is from before the call was recorded, since which its signature or group may have been forgotten.
  void remember(const Fingerprint& print, uint64_t generation, Family family) {
    std::lock_guard lock(mutex_);
    if (!state_ || generation != generation_) return;
    keep(state_->known, print.call, family.known);
    if (family.opening.empty()) return;
    keep(state_->families, print.family, std::make_shared<const Family>(std::move(family)));
  }

  uint32_t next_definition_id() {
    std::lock_guard lock(mutex_);
    return state_ ? state_->definitions.next_id() : 0;
  }

  void append_definition(std::string_view line) {
    TORCH_CHECK_VALUE(line.size() <= RING_MAX_DEFINITION_BYTES, "a line of ", line.size(), " bytes does not fit the ring");
    std::lock_guard lock(mutex_);
    if (state_) state_->definitions.append(line);
  }

  // Families name no signature, so they stay.
  void forget_signatures() {
    std::lock_guard lock(mutex_);
    generation_++;
    if (!state_) return;
    state_->known.clear();
    state_->definitions.forgotten();
  }

  void forget() {
    std::lock_guard lock(mutex_);
    generation_++;
    if (!state_) return;
    state_->known.clear();
    state_->families.clear();
  }

  std::atomic<bool> diverted{false};  // calls on a device are being coalesced or captured

  // On the polling thread.

  // Finds ends on the host while it sleeps. True once `wake` has been called.
  bool sleep(int64_t nanoseconds) {
    for (int64_t now = now_ns(), until = now + nanoseconds; now < until; now = now_ns()) {
      int64_t nap = now < fast_until_ns_ ? std::min<int64_t>(until - now, RANKWATCH_FAST_NS) : until - now;
      std::unique_lock lock(mutex_);
      if (woken_.wait_for(lock, std::chrono::nanoseconds(nap), [this] { return is_woken_; })) return true;
      lock.unlock();
      sweep();
    }
    return false;
  }

  void wake() {
    std::lock_guard lock(mutex_);
    is_woken_ = true;
    woken_.notify_all();
  }

  void sweep() {
    Operations ended;
    std::lock_guard lock(mutex_);
    if (state_ && state_->on_host.sweep(state_->events, ended)) fast_until_ns_ = now_ns() + RANKWATCH_STAY_FAST_NS;
  }

  Operations take_from_host(int64_t patience_ns) {
    Operations taken;
    int64_t latest = now_ns() - patience_ns;
    std::lock_guard lock(mutex_);
    if (state_) state_->on_host.take(taken, [&](const Operation& each) { return each.started_ns <= latest; });
    return taken;
  }

  // Each lane, and whether one of its ends can show only in the status dump.
  std::vector<std::pair<uint16_t, bool>> busy_queues() {
    std::vector<std::pair<uint16_t, bool>> lanes;
    std::lock_guard lock(mutex_);
    if (!state_) return lanes;
    for (const auto& [lane, queue] : state_->queues) {
      if (queue.size()) lanes.emplace_back(lane, queue.has_one_without_future());
    }
    return lanes;
  }

  // Raises `finished` to what the queue knows.
  Operations retire(uint16_t lane, uint64_t& finished, int64_t patience_ns) {
    Operations taken;
    std::lock_guard lock(mutex_);
    if (state_) {
      DeviceQueue& queue = state_->queues[lane];
      queue.retire(finished, state_->events);
      queue.take_if_troubled(patience_ns, taken);
      finished = queue.finished;
    }
    return taken;
  }

  // Its id may be given to another group's lane, whose numbers begin again.
  void drop_queue(uint16_t lane) {
    std::lock_guard lock(mutex_);
    if (state_ && !state_->queues[lane].size()) state_->queues.erase(lane);
  }

  // The object itself stays, since other threads may be inside the kernel.
  void close() {
    std::optional<State> closed;
    std::lock_guard lock(mutex_);
    closed.swap(state_);
  }

 private:
  template <typename Value>
  static void keep(std::unordered_map<uint64_t, Value>& table, uint64_t key, Value value) {
    if (table.size() >= RANKWATCH_MAX_KNOWN_CALLS) table.clear();
    table.insert_or_assign(key, std::move(value));
  }

  struct State {
    State(uint64_t* words, Event* records, char* lines) : events(words, records), definitions(words, lines) {}

    Events events;
    Definitions definitions;
    std::unordered_map<uint64_t, Known> known;
    std::unordered_map<uint64_t, std::shared_ptr<const Family>> families;
    HostOperations on_host;
    std::unordered_map<uint16_t, DeviceQueue> queues;
  };

  std::mutex mutex_;
  std::optional<State> state_;
  std::atomic<uint64_t> generation_{0};
  std::atomic<int64_t> fast_until_ns_{0};
  std::condition_variable woken_;
  bool is_woken_ = false;
};

}  // namespace rankwatch
