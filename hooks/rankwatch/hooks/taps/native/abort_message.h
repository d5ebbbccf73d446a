// Writes why the process is about to abort into the ring, where the relay finds it afterwards. NCCL's watchdog
// aborts on a CUDA error, often before Python has raised it. Nothing here takes a lock or the GIL.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <c10/util/Type.h>
#include <cstring>
#include <exception>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace rankwatch::abort_message {

inline std::atomic<char*> slot{nullptr};  // laid out as `Slot` of ring.py
inline std::terminate_handler next_handler = nullptr;

inline void write_to(char* memory) { slot = memory; }

// Only the first is kept, since it is the cause of any others.
inline void write(const std::string& type, const char* text) {
  char* memory = slot.exchange(nullptr);
  if (!memory) return;
  std::string message = type + '\n' + text;
  uint64_t length = std::min(message.size(), RING_ABORT_MESSAGE_BYTES - sizeof length);
  std::memcpy(memory + sizeof length, message.data(), length);
  __atomic_store_n(reinterpret_cast<uint64_t*>(memory), length, __ATOMIC_RELEASE);
}

// The handler that was there before still runs, and prints what it always did.
inline void catch_terminate() {
  if (next_handler) return;
  next_handler = std::set_terminate([] {
    try {
      if (std::current_exception()) throw;
    } catch (const std::exception& error) {
      write(c10::demangle(typeid(error).name()), error.what());
    } catch (...) {
    }
    next_handler();
  });
}

// NCCL2 logs a CUDA error and aborts with no exception. Its hooks run on the thread that met the error, where
// CUDA still holds it and a peek cannot block.
inline void write_cuda_error() {
  auto peek = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "cudaPeekAtLastError"));
  auto describe = reinterpret_cast<const char* (*)(int)>(dlsym(RTLD_DEFAULT, "cudaGetErrorString"));
  constexpr int kFirstStickyError = 700, kEccError = 214, kNvlinkError = 220;
  int error = peek && describe ? peek() : 0;
  if (error >= kFirstStickyError || error == kEccError || error == kNvlinkError) {
    write("AcceleratorError", (std::string("CUDA error: ") + describe(error)).c_str());
  }
}

template <typename Backend>
auto add_hook(Backend& backend, int) -> decltype(backend.registerAbortHook(0, write_cuda_error)) {
  backend.registerAbortHook(reinterpret_cast<int64_t>(&slot), write_cuda_error);
}

// torch before 2.14.
template <typename Backend>
void add_hook(Backend&, long) {}

inline void catch_abort(c10d::Backend& backend) {
  try {
    add_hook(backend, 0);
  } catch (const std::exception&) {  // this backend has no such hooks
  }
}

}  // namespace rankwatch::abort_message
