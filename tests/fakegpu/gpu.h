// What the parts of the fake CUDA share. Device memory is host memory, and a stream is a thread.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <vector>

namespace fake {

using Task = std::function<void()>;
using Lock = std::unique_lock<std::mutex>;

constexpr int kMaxDevices = 8;

// State that is never destroyed: stream threads outlive static destructors, and kernels are registered while
// libraries load.
template <typename State>
State& forever() {
  static auto* state = new State;
  return *state;
}

// One lock guards all streams, events and graphs.
struct Gpu {
  std::mutex mutex;
  std::condition_variable progress;
  std::atomic<cudaError_t> sticky_error{cudaSuccess};
};

inline Gpu& gpu() { return forever<Gpu>(); }
inline Lock lock_gpu() { return Lock(gpu().mutex); }
inline cudaError_t sticky_error() { return gpu().sticky_error; }

// Returns early, with the error, once the context is broken.
template <typename Ready>
cudaError_t wait_until(Lock& lock, Ready ready) {
  gpu().progress.wait(lock, [&] { return ready() || sticky_error(); });
  return sticky_error();
}

// devices.cpp
int current_device();
void activate_context();
long setting(const char* variable, long otherwise);

// streams.cpp. The first two need the lock.
cudaStream_t resolve(cudaStream_t stream);
void push(cudaStream_t resolved, Task task);
void enqueue(cudaStream_t stream, Task task);

// graphs.cpp
bool is_capturing(cudaStream_t stream);
bool capture_forbids_this_thread();  // needs the lock

}  // namespace fake

struct CUstream_st {
  std::deque<fake::Task> tasks;
  std::condition_variable wake;
  uint64_t issued = 0, done = 0;
  bool has_thread = false;
  int device = 0;
  cudaGraph_t capture = nullptr;
};

struct CUgraph_st {
  std::vector<fake::Task> tasks;
  std::set<cudaStream_t> streams;  // those that are capturing into it
  unsigned long long id;
  bool is_global;
};
