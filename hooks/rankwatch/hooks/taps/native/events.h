// Writes the ring's events and counters as recorder.py does. The build passes the layout in from ring.py.
#pragma once

#include <time.h>

#include <cstdint>
#include <vector>

namespace rankwatch {

inline int64_t now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

struct Event {
  uint64_t time_ns, sequence, detail;
  uint32_t reference;
  uint16_t lane;
  uint8_t kind, flags;
};
static_assert(sizeof(Event) == RING_EVENT_BYTES);

// The caller holds a lock.
class Events {
 public:
  Events(uint64_t* words, Event* events) : words_(words), events_(events), issuing_(RING_MAX_LANES) {}

  uint64_t next_sequence(uint16_t lane) const { return started(lane) + 1; }

  uint64_t start(uint16_t lane, uint32_t signature, uint8_t flags, int64_t at) {
    uint64_t sequence = ++started(lane);
    pending(lane)++;
    if (issuing_[lane]++) flags |= RING_RACED;
    write({uint64_t(at), sequence, words_[RING_OPTIMIZER_STEPS], signature, lane, RING_START, flags});
    return sequence;
  }

  void issued(uint16_t lane) { issuing_[lane]--; }

  void note(uint8_t kind, uint16_t lane, uint64_t sequence, uint64_t detail, uint8_t flags, uint32_t reference = 0) {
    write({uint64_t(now_ns()), sequence, detail, reference, lane, kind, flags});
  }

  uint64_t start_replay(uint16_t lane, uint32_t part, uint64_t count) {
    pending(lane) += count;
    note(RING_REPLAY_START, lane, started(lane) += count, words_[RING_OPTIMIZER_STEPS], 0, part);
    return started(lane);
  }

  void count_optimizer_steps(int64_t steps) { words_[RING_OPTIMIZER_STEPS] += steps; }

  void end_replay(uint8_t kind, uint16_t lane, uint64_t last, uint64_t count) {
    pending(lane) -= count;
    note(kind, lane, last, 0, RING_COARSE);
  }

  void end(uint8_t kind, uint16_t lane, uint64_t sequence, uint64_t detail, uint32_t failure, uint8_t flags) {
    pending(lane)--;
    write({uint64_t(now_ns()), sequence, detail, failure, lane, kind, flags});
  }

  // False if a later operation has taken a number.
  bool refuse(uint16_t lane, uint64_t sequence) {
    if (started(lane) != sequence) return false;
    started(lane)--;
    end(RING_REFUSED, lane, sequence, 0, 0, 0);
    return true;
  }

 private:
  uint64_t& started(uint16_t lane) const { return words_[RING_COUNTERS + 2 * lane]; }
  uint64_t& pending(uint16_t lane) const { return words_[RING_COUNTERS + 2 * lane + 1]; }

  void write(const Event& event) {
    uint64_t head = words_[RING_EVENTS_HEAD];
    events_[head % RING_EVENT_CAPACITY] = event;
    __atomic_store_n(&words_[RING_EVENTS_HEAD], head + 1, __ATOMIC_RELEASE);
  }

  uint64_t* words_;
  Event* events_;
  std::vector<uint16_t> issuing_;
};

}  // namespace rankwatch
