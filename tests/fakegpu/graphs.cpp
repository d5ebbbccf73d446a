// Stream capture and graph launches.
//
// Only a model: a graph is its tasks in the order of their capture, so branches do not overlap. It is never
// freed, and a forbidden call fails without invalidating the capture.
#include "gpu.h"

namespace fake {
namespace {

thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
int global_captures = 0;
unsigned long long captures = 0;

cudaError_t describe_capture(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                             cudaGraph_t* graph, const cudaGraphNode_t** dependencies, size_t* count) {
  Lock lock = lock_gpu();
  cudaGraph_t capture = resolve(stream)->capture;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = nullptr;
  if (count) *count = 0;
  return cudaSuccess;
}

}  // namespace

bool is_capturing(cudaStream_t stream) {
  Lock lock = lock_gpu();
  return resolve(stream)->capture;
}

bool is_any_capturing() { return global_captures; }
bool capture_forbids_this_thread() { return global_captures && capture_mode == cudaStreamCaptureModeGlobal; }

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Lock lock = lock_gpu();
  stream = resolve(stream);
  stream->capture = new CUgraph_st{{}, {stream}, ++captures, mode == cudaStreamCaptureModeGlobal};
  global_captures += stream->capture->is_global;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Lock lock = lock_gpu();
  cudaGraph_t capture = *graph = resolve(stream)->capture;
  if (!capture) return cudaErrorIllegalState;
  global_captures -= capture->is_global;
  for (cudaStream_t each : capture->streams) each->capture = nullptr;
  capture->streams.clear();
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* count) {
  return describe_capture(stream, status, id, graph, dependencies, count);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return describe_capture(stream, status, nullptr, nullptr, nullptr, nullptr);
}

// Most kernels leave no task, and torch warns of a graph without nodes.
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return *count = 1, cudaSuccess; }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return *executable = reinterpret_cast<cudaGraphExec_t>(graph), cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const Task& task : reinterpret_cast<cudaGraph_t>(executable)->tasks) enqueue(stream, task);
  return sticky_error();
}

}  // extern "C"
}  // namespace fake
