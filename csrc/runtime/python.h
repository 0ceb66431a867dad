// Calls between Python and C++ for code that runs on every op, where pybind11's cost would show.
#pragma once

#include "bindings.h"
#include "runtime/arithmetic.h"

namespace fm {

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object call(py::handle function, PyObject* argument) {
  return checked(PyObject_Vectorcall(function.ptr(), &argument, 1, nullptr));
}

inline double as_double(PyObject* number) {
  const double value = PyFloat_AsDouble(number);
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

// A Python function that passes its positional arguments to `body(arguments, count)`.
template <class Body>
py::object fast_function(Body body) {
  const auto enter = [](PyObject* self, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    try {
      return (*static_cast<Body*>(PyCapsule_GetPointer(self, nullptr)))(arguments, count)
          .release()
          .ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const py::builtin_exception& error) {
      error.set_error();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    }
    return nullptr;
  };
  static PyMethodDef definition{"fmkernels",
                                reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+enter)),
                                METH_FASTCALL, nullptr};
  const py::capsule self(new Body(std::move(body)),
                         [](void* owned) { delete static_cast<Body*>(owned); });
  return checked(PyCFunction_New(&definition, self.ptr()));
}

using InstructionSpec = std::pair<std::string, std::vector<int>>;

inline std::vector<Instruction> to_instructions(const std::vector<InstructionSpec>& specs) {
  std::vector<Instruction> instructions;
  for (auto [name, places] : specs) {
    places.resize(3, places.at(0));
    instructions.push_back({operation_named(name), places[0], places[1], places[2]});
  }
  return instructions;
}

}  // namespace fm
