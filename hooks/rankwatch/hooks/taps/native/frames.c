// Where the calling thread's Python frames stand. In C, because the interpreter's own headers are not all C++.
//
// This needs no GIL: only a thread itself changes its frames, and it is busy here. An address stands for one
// place in the code for as long as its code object lives, so whoever remembers a call keeps those alive.
#define Py_BUILD_CORE_MODULE
#include <Python.h>

#if PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#error "the native tap does not know the frames of this Python"
#elif PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif

// Innermost first. Returns how many were written.
int rankwatch_python_places(uintptr_t* places, int room) {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  int count = 0;
  if (thread == NULL) return 0;
#if PY_VERSION_HEX >= 0x030D0000
  for (_PyInterpreterFrame* frame = thread->current_frame; frame && count < room; frame = frame->previous) {
    places[count++] = (uintptr_t)frame->instr_ptr;
  }
#elif PY_VERSION_HEX >= 0x030B0000
  for (_PyInterpreterFrame* frame = thread->cframe->current_frame; frame && count < room; frame = frame->previous) {
    places[count++] = (uintptr_t)frame->prev_instr;
  }
#else
  // Equal code objects can share their bytes, so the object's own address is taken.
  for (PyFrameObject* frame = thread->frame; frame && count + 1 < room; frame = frame->f_back) {
    places[count++] = (uintptr_t)frame->f_code;
    places[count++] = (uintptr_t)frame->f_lasti;
  }
#endif
  return count;
}
