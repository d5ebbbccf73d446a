// Folds words into 64 bits. A table of 8,192 takes a new call for a known one once in 2^51 times.
#pragma once

#include <cstdint>

namespace rankwatch {

class Hash {
 public:
  void add(uint64_t word) {
    state_ = (state_ ^ word) * 0x9E3779B97F4A7C15;
    state_ = (state_ ^ state_ >> 31) * 0xBF58476D1CE4E5B9;
    state_ ^= state_ >> 29;
  }
  void add(const void* address) { add(reinterpret_cast<uint64_t>(address)); }
  uint64_t value() const { return state_; }

 private:
  uint64_t state_ = 0x243F6A8885A308D3;
};

// The same choice as rankwatch.proto.sampling makes.
inline bool is_sampled(uint64_t sequence, uint32_t period) {
  uint64_t mixed = sequence * 0x9E3779B97F4A7C15;
  mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9;
  return (mixed >> 32) % period == 0;
}

}  // namespace rankwatch
