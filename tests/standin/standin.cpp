// A c10d backend for tests that behaves as NCCL does, seen from outside, and needs no GPU. It moves no data.
//
// One thread plays the GPU: it runs a process's operations in order, and a collective ends once every member
// has reached it with the same arguments. Members meet in a shared file. Each backend has a watchdog that
// sets result futures every 100 ms, and aborts the process after a timeout.
#include <fcntl.h>
#include <pybind11/chrono.h>
#include <sys/mman.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/version.h>
#include <unistd.h>

#include <ATen/core/dispatch/Dispatcher.h>
#include <atomic>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <condition_variable>
#include <deque>
#include <list>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace standin {
namespace py = pybind11;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Flag = std::shared_ptr<std::atomic<bool>>;

constexpr int kMaxRanks = 8, kHistory = 4096;
enum Result : uint8_t { kSuccess, kTimeout, kCommunicationError };

struct Meeting {
  std::atomic<uint64_t> reached[kMaxRanks], arguments[kMaxRanks][kHistory];
  std::atomic<uint64_t> sent[kMaxRanks][kMaxRanks], received[kMaxRanks][kMaxRanks];
};

// What a test can change.
struct Knobs {
  std::string name = "nccl";
  bool null_work = true;  // for synchronous calls, as from torch 2.8
  bool recorder = true;   // Flight Recorder, without which there is no status
  int abort_after_ms = 1000;
  std::atomic<bool> capturing{false}, device_lost{false}, network_error{false};
};
Knobs& knobs = *new Knobs;

class Stream {
 public:
  Stream() { std::thread([this] { run(); }).detach(); }

  // `step` is called again until it returns true.
  void push(std::function<bool()> step) {
    std::lock_guard lock(mutex_);
    steps_.push_back(std::move(step));
    news_.notify_all();
  }

  void synchronize() {
    std::unique_lock lock(mutex_);
    news_.wait(lock, [this] { return steps_.empty(); });
  }

 private:
  void run() {
    for (std::unique_lock lock(mutex_);; steps_.pop_front(), news_.notify_all()) {
      news_.wait(lock, [this] { return !steps_.empty(); });
      auto& step = steps_.front();
      lock.unlock();
      while (!step()) std::this_thread::sleep_for(500us);
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable news_;
  std::deque<std::function<bool()>> steps_;
};

Stream& stream() {
  static auto* only = new Stream;
  return *only;
}

struct Event {
  void record() {
    stream().push([at = at] { return *at = Clock::now().time_since_epoch().count(), true; });
  }
  std::shared_ptr<std::atomic<int64_t>> at = std::make_shared<std::atomic<int64_t>>(0);
};

struct Queued {
  uint64_t sequence;
  std::function<bool()> is_done;
  c10::intrusive_ptr<c10::ivalue::Future> result;
  Clock::time_point since = Clock::now();
};

struct Work : c10d::Work {
  Work(Queued queued, Tensors tensors) : queued(std::move(queued)), tensors(std::move(tensors)) {}

  bool wait(std::chrono::milliseconds) override {
    if (!knobs.capturing) stream().push(queued.is_done);
    return true;
  }
  bool isCompleted() override { std::abort(); }  // a CUDA call, which the hooks must never make
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override { return queued.result; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
    future->markCompleted(c10::IValue(tensors));
    return future;
  }

  Queued queued;
  Tensors tensors;
};

// Outlives its backend, since the watchdog is never joined.
struct Watchdog {
  void run() {
    for (;; std::this_thread::sleep_for(100ms)) {
      std::lock_guard lock(mutex);
      for (auto it = queue.begin(); it != queue.end();) {
        if (aborted || (it->is_done() && !knobs.device_lost)) {
          it->result->markCompleted(c10::IValue(uint8_t{kSuccess}));
          completed = it->sequence;
          it = queue.erase(it);
        } else if (knobs.network_error || Clock::now() - it->since > timeout) {
          fail(*it, knobs.network_error ? kCommunicationError : kTimeout);
        } else {
          ++it;
        }
      }
    }
  }

  [[noreturn]] void fail(Queued& work, Result why) {
    if (knobs.abort_after_ms) {
      work.result->markCompleted(c10::IValue(uint8_t{why}));
      error = why;
      std::this_thread::sleep_for(std::chrono::milliseconds(knobs.abort_after_ms));
    }
    std::abort();
  }

  std::mutex mutex;
  std::list<Queued> queue;
  std::chrono::milliseconds timeout;
  std::atomic<int64_t> enqueued{-1}, completed{-1};
  std::atomic<int> error{0};
  std::atomic<bool> aborted{false};
};
auto& watchdogs = *new std::vector<Watchdog*>;

// Before torch 2.8, Python needs a Work from every collective.
template <typename Options>
bool is_async(const Options& options) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 8
  return true;
#else
  return options.asyncOp;
#endif
}

class Backend : public c10d::Backend {
 public:
  Backend(const std::string& file, int rank, int size, std::chrono::milliseconds timeout)
      : c10d::Backend(rank, size), uid(watchdogs.size()), watchdog(*watchdogs.emplace_back(new Watchdog)) {
    int fd = open(file.c_str(), O_RDWR | O_CREAT, 0600);
    TORCH_CHECK(size <= kMaxRanks && ftruncate(fd, sizeof(Meeting)) == 0);
    meeting_ = static_cast<Meeting*>(mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    close(fd);
    watchdog.timeout = timeout;
    if (!std::getenv("TORCH_NCCL_BLOCKING_WAIT")) std::thread([dog = &watchdog] { dog->run(); }).detach();
  }

  const std::string getBackendName() const override { return knobs.name; }
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void setSequenceNumberForGroup() override {}
  bool supportsCoalescing() const { return true; }
  void abort() { watchdog.aborted = true; }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective(1, tensors, is_async(options));
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective(2, tensors, is_async(options));
  }
  WorkPtr send(Tensors& tensors, int peer, int) override {
    return message(tensors, meeting_->sent[rank_][peer], meeting_->received[rank_][peer], sends_[peer]);
  }
  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return message(tensors, meeting_->received[peer][rank_], meeting_->sent[peer][rank_], receives_[peer]);
  }

  void startCoalescing() override { batch_.emplace(); }
  WorkPtr endCoalescing() override {
    auto parts = *std::exchange(batch_, std::nullopt);
    if (parts.empty()) return nullptr;
    auto all_done = [parts] { return std::all_of(parts.begin(), parts.end(), [](auto& part) { return part(); }); };
    return enqueue(std::exchange(batch_has_messages_, false) ? ++messages_ : collectives_, all_done, {});
  }

  const size_t uid;
  Watchdog& watchdog;

 private:
  WorkPtr collective(uint64_t op, Tensors& tensors, bool async) {
    if (!batch_ || batch_->empty()) collectives_++;
    Flag done = std::make_shared<std::atomic<bool>>(false);
    if (!knobs.capturing) {
      stream().push([done, meeting = meeting_, rank = rank_, size = size_, dog = &watchdog, turn = ++turns_,
                     arguments = op + 8 * tensors[0].numel()] {
        meeting->arguments[rank][turn % kHistory] = arguments;
        meeting->reached[rank] = turn;
        for (int peer = 0; peer < size && !dog->aborted; peer++) {
          if (meeting->reached[peer] < turn || meeting->arguments[peer][turn % kHistory] != arguments) return false;
        }
        return *done = true;
      });
    }
    auto is_done = [done] { return done->load(); };
    if (batch_) batch_->push_back(is_done);
    auto work = enqueue(collectives_, is_done, tensors);
    return async || !knobs.null_work ? work : nullptr;
  }

  // On a stream of its own: it begins in order, and holds up later work only through `wait`.
  WorkPtr message(Tensors& tensors, std::atomic<uint64_t>& own, std::atomic<uint64_t>& theirs, uint64_t& count) {
    uint64_t turn = ++count;
    stream().push([&own, turn] { return own = turn, true; });
    auto is_done = [&own, &theirs, turn] { return own >= turn && theirs >= turn; };
    if (!batch_) return enqueue(++messages_, is_done, tensors);
    batch_->push_back(is_done);
    batch_has_messages_ = true;
    return nullptr;
  }

  WorkPtr enqueue(uint64_t sequence, std::function<bool()> is_done, Tensors tensors) {
    Queued queued{sequence, is_done, c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get())};
    if (!batch_ && !knobs.capturing) {
      std::lock_guard lock(watchdog.mutex);
      watchdog.queue.push_back(queued);
      watchdog.enqueued = sequence;
    }
    return c10::make_intrusive<Work>(queued, std::move(tensors));
  }

  Meeting* meeting_;
  uint64_t collectives_ = 0, messages_ = 0, turns_ = 0, sends_[kMaxRanks] = {}, receives_[kMaxRanks] = {};
  std::optional<std::vector<std::function<bool()>>> batch_;
  bool batch_has_messages_ = false;
};

py::bytes status_json(bool includeCollectives) {
  TORCH_CHECK(!includeCollectives, "a dump with entries holds the GIL for too long");
  std::string statuses;
  for (size_t uid = 0; knobs.recorder && uid < watchdogs.size(); uid++) {
    if (watchdogs[uid]->enqueued < 0) continue;
    statuses += c10::str(statuses.empty() ? "" : ",", '"', uid, R"(":{"last_enqueued_collective":")",
                         watchdogs[uid]->enqueued.load(), R"(","last_completed_collective":")",
                         watchdogs[uid]->completed.load(), R"(","last_started_collective":"-1"})");
  }
  return c10::str(R"({"pg_status":{)", statuses, "}}");
}

// A tensor on a device of its own, so that one group can have Gloo for the CPU and this backend beside it.
at::Tensor device_tensor(int64_t elements) {
  // With an autograd key, as a CUDA tensor has, where torch has a kernel for this device's.
  c10::InferenceMode no_autograd_key(
      !c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(c10::DispatchKey::AutogradPrivateUse1));
  c10::Device device(c10::DeviceType::PrivateUse1, 0);
  c10::Storage storage(c10::Storage::use_byte_size_t(), 4 * elements, c10::DataPtr(nullptr, device));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), caffe2::TypeMeta::Make<float>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({elements});
  return tensor;
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::PrivateUse1>);

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init([](std::string file, int rank, int size, std::chrono::milliseconds timeout) {
        return c10::make_intrusive<Backend>(file, rank, size, timeout);
      }))
      .def_readonly("uid", &Backend::uid)
      .def("get_error", [](Backend& self) { return self.watchdog.error.load(); })
      .def_property_readonly("options", [](Backend& self) {
        return py::module_::import("types").attr("SimpleNamespace")(py::arg("_timeout") = self.watchdog.timeout);
      });
  py::class_<Event>(module, "Event")
      .def(py::init<>())
      .def("record", &Event::record)
      .def("nanoseconds", [](Event& self) { return self.at->load(); });
  module.def("configure", [](std::string name, bool null_work, bool recorder, int abort_after_ms) {
    knobs.name = name, knobs.null_work = null_work, knobs.recorder = recorder, knobs.abort_after_ms = abort_after_ms;
  });
  module.def("compute", [](double seconds) {
    stream().push([seconds] { return std::this_thread::sleep_for(std::chrono::duration<double>(seconds)), true; });
  });
  module.def("synchronize", [] { stream().synchronize(); }, py::call_guard<py::gil_scoped_release>());
  module.def("capture", [](bool on) { knobs.capturing = on; });
  module.def("lose_device", [] { knobs.device_lost = true; });
  module.def("break_network", [] { knobs.network_error = true; });
  module.def("status_json", &status_json, py::arg("includeCollectives") = true);
  module.def("device_tensor", &device_tensor);
}
}  // namespace standin
