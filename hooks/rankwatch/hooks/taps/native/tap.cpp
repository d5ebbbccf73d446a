// The native tap: a kernel on each c10d op, a wrapper of `Work.wait`, and their ties to Python.
//
// A call that the session does not know is recorded by the Python tap, which then teaches it to the session.
// One that differs from those only in its sizes needs no Python.
#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/library.h>

#include "abort_message.h"
#include "fingerprint.h"
#include "session.h"
#include "sizes.h"

namespace rankwatch {
namespace {

namespace py = pybind11;

constexpr c10::DispatchKeySet kKeysAfterTap(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
constexpr size_t kUsualSizesBytes = 256;

// The Python objects are touched only with the GIL.
struct Run : Session {
  using Session::Session;

  py::object ring;       // keeps the memory mapped
  py::object callbacks;  // a _Callbacks of tap.py
  py::object works;      // the Works that Python follows, by id
  int handing_over = 0;  // operations are on their way into `works`
};

// Never freed: threads may still be in the kernel as the process exits.
std::atomic<Run*> current_run{nullptr};
torch::Library* library = nullptr;

// For what Python must hear of to keep its books. A signal handler that raises does so after the call, not in
// place of it.
template <typename... Arguments>
void tell(Run& run, const char* what, Arguments&&... arguments) {
  std::optional<py::error_already_set> interruption;
  if (PyErr_CheckSignals()) interruption.emplace();
  if (py::object callbacks = run.callbacks) callbacks.attr(what)(std::forward<Arguments>(arguments)...);
  if (interruption) throw *interruption;
}

// With the GIL, in a catch block.
py::object describe(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const char* text = from_torch ? from_torch->what_without_backtrace() : error.what();
  auto decoded = py::reinterpret_steal<py::object>(PyUnicode_DecodeUTF8(text, strlen(text), "replace"));
  return py::handle(PyExc_RuntimeError)(decoded);
}

// A reference that can be let go of without the GIL.
struct Held {
  ~Held() {
    if (object) {
      py::gil_scoped_acquire gil;
      object = py::object();
    }
  }
  py::object object;
};

class Kernel : public c10::OperatorKernel {
 public:
  Kernel(size_t index, const Layout& layout) : index_(index), layout_(layout) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    Run* run = current_run.load(std::memory_order_acquire);
    if (!run) return op.redispatchBoxed(keys & kKeysAfterTap, stack);
    const c10::FunctionSchema& schema = op.schema();
    auto arguments = torch::jit::last(*stack, schema.arguments().size());
    auto print = fingerprint(index_, layout_.reduce_op, arguments);
    auto call = print ? run->start(print->call) : std::nullopt;
    if (print && !call) call = start_with_new_sizes(*run, *print, arguments);
    if (!call) return through_python(*run, print, op, keys, stack);
    try {
      op.redispatchBoxed(keys & kKeysAfterTap, stack);
    } catch (const std::exception& error) {
      py::gil_scoped_acquire gil;
      py::error_scope keep_pending_error;
      tell(*run, "known_call_raised", call->known.lane, call->sequence, describe(error));
      throw;
    }
    run->issued(*call, schema.returns().empty() ? nullptr : &stack->back());
  }

 private:
  std::optional<Call> start_with_new_sizes(Run& run, const Fingerprint& print, c10::ArrayRef<c10::IValue> arguments) {
    uint64_t generation = run.generation();
    auto family = run.family_of_new(print);
    if (!family) return std::nullopt;
    // Outside the lock, since a tensor subclass may answer from Python.
    std::string line;
    line.reserve(family->opening.size() + kUsualSizesBytes);
    if (!write_sizes(line.append(family->opening), layout_, arguments, family->members)) return std::nullopt;
    run.define(print, generation, family->known, line);
    return run.start(print.call);
  }

  void through_python(Run& run, std::optional<Fingerprint> print, const c10::OperatorHandle& op,
                      c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    uint64_t generation = run.generation();
    Held started;
    {
      py::gil_scoped_acquire gil;
      if (py::object callbacks = run.callbacks) {
        py::list arguments;
        for (const c10::IValue& each : torch::jit::last(*stack, op.schema().arguments().size())) {
          arguments.append(torch::jit::toPyObject(each));
        }
        py::object answer = callbacks.attr("start")(index_, arguments);
        if (!answer.is_none()) started.object = std::move(answer);
      }
    }
    if (!started.object) return op.redispatchBoxed(keys & kKeysAfterTap, stack);
    try {
      op.redispatchBoxed(keys & kKeysAfterTap, stack);
    } catch (const std::exception& error) {
      py::gil_scoped_acquire gil;
      py::error_scope keep_pending_error;
      tell(run, "raised", py::object(std::move(started.object)), describe(error));
      throw;
    }
    py::gil_scoped_acquire gil;
    py::object result = op.schema().returns().empty() ? py::none() : torch::jit::toPyObject(stack->back());
    py::object prints = print ? py::object(py::make_tuple(print->family, print->call)) : py::none();
    tell(run, "issued", py::object(std::move(started.object)), result, prints, generation);
  }

  size_t index_;
  Layout layout_;
};

// Of a CallReader of calls.py.
Layout layout_of(py::handle reader) {
  auto place = [](py::handle at) { return at.is_none() ? -1 : at.cast<int>(); };
  py::tuple splits = reader.attr("splits_at");
  return {place(reader.attr("reduce_op_at")), place(reader.attr("payload_at")), place(splits[0]), place(splits[1]),
          place(splits[2]), place(splits[3]), reader.attr("has_parts").cast<bool>()};
}

void attach(const py::list& readers) {
  auto made = std::make_unique<torch::Library>(torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect,
                                               __FILE__, __LINE__);
  for (size_t index = 0; index < readers.size(); index++) {
    auto kernel = std::make_unique<Kernel>(index, layout_of(readers[index]));
    auto name = readers[index].attr("name").cast<std::string>();
    made->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
  library = made.release();
  abort_message::catch_terminate();
}

const py::detail::type_info* work_type = nullptr;

const c10d::Work* work_of(PyObject* object) {
  py::detail::type_caster_generic caster(work_type);
  return caster.load(object, false) ? static_cast<const c10d::Work*>(caster.value) : nullptr;
}

bool python_follows_some(const Run& run) {
  return run.handing_over || (run.works && PyDict_GET_SIZE(run.works.ptr()));
}

// Written against Python's own interface, as pybind11's would cost more than all the rest of a call.
// `wrapped` holds the original method and the Python tap's wrapper of it.
PyObject* wait(PyObject* wrapped, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  auto call = [&](bool in_python) { return PyObject_Vectorcall(PyTuple_GET_ITEM(wrapped, in_python), args, count, names); };
  Run* run = current_run.load(std::memory_order_acquire);
  if (!run || !count) return call(false);
  try {
    const c10d::Work* work = work_of(args[0]);
    if (!work || !run->begin_wait(work)) return call(python_follows_some(*run));
    auto result = py::reinterpret_steal<py::object>(call(false));
    if (!result) {
      py::error_already_set error;
      tell(*run, "waited", py::handle(args[0]), error.value());
      throw error;
    }
    if (!run->end_wait(work) && python_follows_some(*run)) tell(*run, "waited", py::handle(args[0]), py::none());
    return result.release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

py::object wrap_wait(py::object original, py::object in_python) {
  static PyMethodDef method{"wait", reinterpret_cast<PyCFunction>(&wait), METH_FASTCALL | METH_KEYWORDS, nullptr};
  work_type = py::detail::get_type_info(typeid(c10d::Work));
  TORCH_CHECK(work_type, "this pybind11 is not the one that torch has");
  auto function = py::reinterpret_steal<py::object>(PyCFunction_New(&method, py::make_tuple(original, in_python).ptr()));
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(function.ptr()));
}

size_t hand_over(Run& run, Operations operations, const py::function& adopt) {
  run.handing_over++;
  auto done = c10::make_scope_exit([&run] { run.handing_over--; });
  for (Operation& each : operations) {
    py::object work = each.work ? py::cast(each.work) : py::none();
    py::object future = each.future && !each.work ? torch::jit::toPyObject(each.future) : py::none();
    adopt(each.lane, each.sequence, each.started_ns / 1e9, each.backend_sequence, work, future,
          py::make_tuple(each.waited, each.waited_at_once, each.blocked));
  }
  return operations.size();
}

int64_t nanoseconds(double seconds) { return static_cast<int64_t>(seconds * 1e9); }

Run* open_run(py::object ring) {
  auto address = [](py::object memory) { return memory.cast<py::buffer>().request(true).ptr; };
  auto* run = new Run(static_cast<uint64_t*>(address(ring.attr("words"))), static_cast<Event*>(address(ring.attr("events"))),
                      static_cast<char*>(address(ring.attr("definitions").attr("memory"))));
  abort_message::write_to(static_cast<char*>(address(ring.attr("abort_message").attr("memory"))));
  run->ring = std::move(ring);
  return run;
}

void bind_events(py::class_<Run>& run) {
  run.def("start",
          [](Run& self, uint16_t lane, uint32_t signature, uint8_t flags) {
            return self.write([&](Events& events) { return events.start(lane, signature, flags, now_ns()); });
          })
      .def("issued", [](Run& self, uint16_t lane) { self.write([&](Events& events) { return events.issued(lane), 0; }); })
      .def("note",
           [](Run& self, uint8_t kind, uint16_t lane, uint64_t sequence, uint64_t detail, uint8_t flags) {
             self.write([&](Events& events) { return events.note(kind, lane, sequence, detail, flags), 0; });
           })
      .def("end",
           [](Run& self, uint8_t kind, uint16_t lane, uint64_t sequence, uint64_t detail, uint32_t failure,
              uint8_t flags) {
             self.write([&](Events& events) { return events.end(kind, lane, sequence, detail, failure, flags), 0; });
           })
      .def("refuse", [](Run& self, uint16_t lane, uint64_t sequence) {
        return self.write([&](Events& events) { return events.refuse(lane, sequence); });
      });
}

void bind_calls(py::class_<Run>& run) {
  run.def("listen",
          [](Run& self, py::object callbacks, py::dict works) {
            self.callbacks = std::move(callbacks);
            self.works = std::move(works);
            current_run = &self;
          })
      .def("stop_listening",
           [](Run& self) {
             Run* expected = &self;
             if (current_run.compare_exchange_strong(expected, nullptr)) abort_message::write_to(nullptr);
             self.forget();
             self.callbacks = py::object();
             self.works = py::object();
           })
      .def("close", [](Run& self) { self.close(), self.ring = py::object(); })
      .def("remember",
           [](Run& self, uint64_t family, uint64_t call, uint64_t generation, uint16_t lane, uint32_t signature, int way,
              c10d::Backend* counter, uint32_t timing_period, std::string opening, int64_t members) {
             Known known{lane, signature, static_cast<Way>(way), counter, timing_period};
             self.remember({family, call}, generation, {known, std::move(opening), members});
           })
      .def("next_definition_id", [](Run& self) { return self.next_definition_id(); })
      .def("append_definition", [](Run& self, const std::string& line) { self.append_definition(line); })
      .def("forget_signatures", [](Run& self) { self.forget_signatures(); })
      .def("forget", [](Run& self) { self.forget(); })
      .def("divert", [](Run& self, bool diverted) { self.diverted = diverted; });
}

void bind_polling(py::class_<Run>& run) {
  run.def("wait",
          [](Run& self, double seconds) {
            // Not a guard object: an interpreter that is ending unwinds the thread from within the second call.
            PyThreadState* thread = PyEval_SaveThread();
            bool woken = self.sleep(nanoseconds(seconds));
            PyEval_RestoreThread(thread);
            return woken;
          })
      .def("set", [](Run& self) { self.wake(); })
      .def("poll_host",
           [](Run& self, double patience, const py::function& adopt) {
             self.sweep();
             return hand_over(self, self.take_from_host(nanoseconds(patience)), adopt);
           })
      .def("drop_queue", [](Run& self, uint16_t lane) { self.drop_queue(lane); })
      .def("busy_queues", [](Run& self) { return self.busy_queues(); })
      .def("poll_queue", [](Run& self, uint16_t lane, uint64_t finished, double patience, const py::function& adopt) {
        hand_over(self, self.retire(lane, finished, nanoseconds(patience)), adopt);
        return finished;
      });
}

}  // namespace

PYBIND11_MODULE(rankwatch_tap, module) {
  // A forked child shares the parent's ring, and another thread may have held the lock.
  pthread_atfork(nullptr, nullptr, [] { current_run = nullptr, abort_message::write_to(nullptr); });
  module.def("attach", &attach);
  module.def("detach", [] { delete std::exchange(library, nullptr); });
  module.def("catch_abort", &abort_message::catch_abort);
  module.def("wrap_wait", &wrap_wait);
  py::class_<Run> run(module, "Session", py::module_local());
  module.def("open_session", &open_run, py::return_value_policy::reference);
  bind_events(run);
  bind_calls(run);
  bind_polling(run);
}

}  // namespace rankwatch
