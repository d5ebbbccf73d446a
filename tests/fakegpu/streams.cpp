// Streams. Each runs its tasks in order, on a thread that starts with the first.
//
// Only a model: the default stream does not synchronise with blocking streams, of which torch makes none.
#include <pthread.h>
#include <signal.h>

#include <thread>

#include "gpu.h"

namespace fake {
namespace {

// 0, cudaStreamLegacy and cudaStreamPerThread.
constexpr uintptr_t kLastDefaultHandle = 2;

struct Streams {
  std::set<cudaStream_t> all;
  cudaStream_t defaults[kMaxDevices] = {};
};

cudaStream_t make_stream() {
  auto* stream = new CUstream_st;
  stream->device = current_device();
  forever<Streams>().all.insert(stream);
  activate_context();
  return stream;
}

void serve(cudaStream_t stream) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "fake-stream");
  for (Lock lock = lock_gpu();;) {
    stream->wake.wait(lock, [&] { return !stream->tasks.empty() && !sticky_error(); });
    Task task = std::move(stream->tasks.front());
    stream->tasks.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    stream->done++;
    gpu().progress.notify_all();
  }
}

cudaError_t drain(Lock& lock, cudaStream_t stream) {
  return wait_until(lock, [stream, last = stream->issued] { return stream->done >= last; });
}

}  // namespace

cudaStream_t resolve(cudaStream_t stream) {
  if (reinterpret_cast<uintptr_t>(stream) > kLastDefaultHandle) return stream;
  cudaStream_t& standard = forever<Streams>().defaults[current_device()];
  return standard ? standard : standard = make_stream();
}

void push(cudaStream_t stream, Task task) {
  if (stream->capture) return stream->capture->tasks.push_back(std::move(task));
  stream->tasks.push_back(std::move(task));
  stream->issued++;
  if (!stream->has_thread) std::thread(serve, stream).detach();
  stream->has_thread = true;
  stream->wake.notify_one();
}

// A full launch queue blocks the host. Its depth is a model: CUDA documents none.
void enqueue(cudaStream_t stream, Task task) {
  static const uint64_t depth = setting("FAKE_CUDA_QUEUE", 1024);
  Lock lock = lock_gpu();
  stream = resolve(stream);
  wait_until(lock, [&] { return stream->issued - stream->done < depth; });
  push(stream, std::move(task));
}

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  Lock lock = lock_gpu();
  return *stream = make_stream(), cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return *priority = 0, cudaSuccess; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Lock lock = lock_gpu();
  stream = resolve(stream);
  if (sticky_error()) return sticky_error();
  return stream->done == stream->issued ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock = lock_gpu();
  stream = resolve(stream);
  return stream->capture ? cudaErrorStreamCaptureUnsupported : drain(lock, stream);
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock = lock_gpu();
  for (cudaStream_t stream : std::set(forever<Streams>().all)) {
    if (stream->device == current_device()) drain(lock, stream);
  }
  return sticky_error();
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  enqueue(stream, [=] { function(data); });
  return sticky_error();
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* data, unsigned) {
  enqueue(stream, [=] { callback(stream, cudaSuccess, data); });
  return sticky_error();
}

}  // extern "C"
}  // namespace fake
