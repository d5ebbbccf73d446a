// Writes the ring's log of definitions as `Log` of ring.py does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace rankwatch {

// The caller holds a lock.
class Definitions {
 public:
  Definitions(uint64_t* words, char* memory) : head_(words + RING_DEFINITIONS_HEAD), memory_(memory) {}

  uint32_t next_id() { return last_id_ = last_id_ % UINT32_MAX + 1; }

  void append(std::string_view line) {
    size_t start = *head_ % RING_DEFINITIONS_BYTES;
    size_t first = std::min<size_t>(line.size(), RING_DEFINITIONS_BYTES - start);
    std::memcpy(memory_ + start, line.data(), first);
    std::memcpy(memory_, line.data() + first, line.size() - first);
    __atomic_store_n(head_, *head_ + line.size(), __ATOMIC_RELEASE);
  }

  // Past half of the log, recorder.py must first forget the signatures that are about to be overwritten.
  bool has_room() const { return *head_ - forgotten_at_ <= RING_DEFINITIONS_BYTES / 2; }
  void forgotten() { forgotten_at_ = *head_; }

 private:
  uint64_t* head_;
  char* memory_;
  uint64_t forgotten_at_ = 0;
  uint32_t last_id_ = 0;
};

}  // namespace rankwatch
