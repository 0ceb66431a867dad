// The parts of the Python module. fmkernels/_C.pyi gives their signatures.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "instruction_sets.h"

namespace py = pybind11;

namespace fm {

template <class T>
using DenseArray = py::array_t<T, py::array::c_style>;

void bind_buffers(py::module_& module);
void bind_plans(py::module_& module);
void bind_elementwise(py::module_& module);
void bind_assignment(py::module_& module);
void bind_posterior(py::module_& module);
void bind_rows(py::module_& module);

}  // namespace fm
