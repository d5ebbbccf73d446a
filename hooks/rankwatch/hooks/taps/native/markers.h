// Records the events of markers.py, which owns the table and reads it. CUDA is called through the table's
// pointers, so the tap builds without it.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <cstdint>

namespace rankwatch {

struct Markers {
  enum State : uint8_t { kFree, kRunning, kStopped, kStoppedAside };
  static constexpr int kNone = -1;

  static uint64_t key_of(uint16_t lane, uint64_t sequence) { return sequence << 16 | lane; }

  // With a weight it starts a stopwatch if one is free, and returns its place.
  int mark(uint16_t lane, uint64_t sequence, uint32_t weight) noexcept {
    int watch = weight ? take_stopwatch(weight) : kNone;
    size_t at = watch == kNone ? take(markers_taken) % RANKWATCH_MAX_MARKERS : RANKWATCH_MAX_MARKERS + watch;
    __atomic_store_n(&keys[at], 0, __ATOMIC_RELEASE);
    if (!record_on_current_stream(events[at], watch != kNone)) return drop(watch), kNone;
    __atomic_store_n(&keys[at], key_of(lane, sequence), __ATOMIC_RELEASE);
    return watch;
  }

  // False if its duration will never be read.
  bool stop(int watch, State state = kStopped) noexcept {
    bool recorded = record_on_current_stream(ends[watch], true);
    __atomic_store_n(&states[watch], recorded ? state : kFree, __ATOMIC_RELEASE);
    return recorded;
  }

  void drop(int watch) noexcept {
    if (watch != kNone) __atomic_store_n(&states[watch], kFree, __ATOMIC_RELEASE);
  }

  // Makes the event if there is none yet. False if it was not recorded.
  bool record_on_current_stream(void*& event, bool timed, void** used = nullptr) noexcept try {
    if (is_broken) return false;
    c10::DeviceGuard guard(c10::Device(c10::kCUDA, device));
    void* stream = nullptr;
    int capturing = 0;
    bool failed = current_stream(device, &stream) || is_capturing(stream, &capturing) ||
                  (!capturing && ((!event && create(&event, timed ? 0 : kDisableTiming)) || record(event, stream)));
    if (failed) is_broken = true, clear_error();  // or torch would take it for the error of its next kernel
    if (used) *used = stream;
    return !failed && !capturing;
  } catch (const std::exception&) {
    return false;
  }

  int (*current_stream)(int32_t device, void** stream);
  int (*is_capturing)(void* stream, int* status);
  int (*create)(void** event, unsigned flags);
  int (*record)(void* event, void* stream);
  int (*clear_error)();
  int32_t device, is_broken;
  uint64_t markers_taken, stopwatches_taken;
  uint64_t keys[RANKWATCH_MAX_MARKERS + RANKWATCH_MAX_STOPWATCHES];
  void* events[RANKWATCH_MAX_MARKERS + RANKWATCH_MAX_STOPWATCHES];
  void* ends[RANKWATCH_MAX_STOPWATCHES];
  uint32_t weights[RANKWATCH_MAX_STOPWATCHES];
  uint8_t states[RANKWATCH_MAX_STOPWATCHES];

 private:
  static constexpr unsigned kDisableTiming = 2;

  static uint64_t take(uint64_t& count) { return __atomic_fetch_add(&count, 1, __ATOMIC_RELAXED); }

  int take_stopwatch(uint32_t weight) {
    int watch = take(stopwatches_taken) % RANKWATCH_MAX_STOPWATCHES;
    uint8_t free = kFree;
    if (!__atomic_compare_exchange_n(&states[watch], &free, kRunning, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
      return kNone;
    }
    return weights[watch] = weight, watch;
  }
};
static_assert(sizeof(Markers) == RANKWATCH_MARKERS_BYTES);

}  // namespace rankwatch
