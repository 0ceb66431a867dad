// Reads and allocates torch's tensors without linking libtorch.
#pragma once

#include "runtime/python.h"

namespace fm {

// A tensor's metadata, laid out as DLPack's DLTensor.
struct TensorView {
  char* data;
  int32_t device_type, device_index;
  int32_t rank;
  uint32_t dtype;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};

// False if the tensor has no plain memory, as a sparse, a meta or a batched one has not.
bool view_tensor(PyObject* tensor, TensorView& view);
bool is_negated(PyObject* tensor);
bool requires_grad(PyObject* tensor);

// The memory of a launch: that of its operands, and new tensors for its outputs.
struct Buffers {
  std::vector<int64_t> operand_bytes;  // from the first element to past the last; 0 if unread
  // A function and its arguments; or None, and the place of an operand that becomes the output.
  std::vector<std::pair<py::object, py::tuple>> allocators;

  size_t size() const { return operand_bytes.size() + allocators.size(); }
  // The outputs ahead of any that is a spent operand.
  size_t new_outputs() const {
    size_t count = 0;
    while (count < allocators.size() && !allocators[count].first.is_none()) ++count;
    return count;
  }
  // Returns the outputs, and writes the address of each operand and then of each output.
  py::tuple open(PyObject* const* operands, size_t count, char** addresses) const;
};

}  // namespace fm
