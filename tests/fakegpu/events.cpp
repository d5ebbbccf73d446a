// Events. As in CUDA, a wait keeps the recording that it saw, and an event that was never recorded is complete.
#include <chrono>
#include <memory>

#include "gpu.h"

namespace fake {

struct Recording {
  bool done = false;
  std::chrono::steady_clock::time_point at;

  void complete() { done = true, at = std::chrono::steady_clock::now(); }
};

}  // namespace fake

struct CUevent_st {
  std::shared_ptr<fake::Recording> recording;
  cudaGraph_t capture = nullptr;  // if it was last recorded in one
};

namespace fake {
extern "C" {

cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new CUevent_st, cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  Lock lock = lock_gpu();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock = lock_gpu();
  stream = resolve(stream);
  event->capture = stream->capture;
  if (event->capture) return cudaSuccess;
  auto recording = event->recording = std::make_shared<Recording>();
  if (stream->done == stream->issued) {
    recording->complete();
  } else {
    push(stream, [recording] {
      Lock lock = lock_gpu();
      recording->complete();
    });
  }
  return sticky_error();
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock = lock_gpu();
  if (sticky_error()) return sticky_error();
  if (capture_forbids_this_thread()) return cudaErrorStreamCaptureUnsupported;
  if (event->capture) return cudaErrorCapturedEvent;
  return !event->recording || event->recording->done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock = lock_gpu();
  return wait_until(lock, [recording = event->recording] { return !recording || recording->done; });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  Lock lock = lock_gpu();
  if (!start->recording || !end->recording) return cudaErrorInvalidResourceHandle;
  if (!start->recording->done || !end->recording->done) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(end->recording->at - start->recording->at).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Lock lock = lock_gpu();
  stream = resolve(stream);
  if (event->capture) {
    // Waiting on an event of a capture that is under way joins the stream to it.
    if (!event->capture->streams.empty()) (stream->capture = event->capture)->streams.insert(stream);
  } else if (event->recording && !event->recording->done) {
    push(stream, [recording = event->recording] {
      Lock lock = lock_gpu();
      wait_until(lock, [&] { return recording->done; });
    });
  }
  return sticky_error();
}

}  // extern "C"
}  // namespace fake
