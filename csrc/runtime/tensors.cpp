#include "runtime/tensors.h"

namespace fm {
namespace {

// The start of DLPack's table of exchange functions, version 1.
struct ExchangeTable {
  uint32_t major_version, minor_version;
  void* earlier_table;
  void *allocate, *export_owned, *import_owned;
  int (*view)(void* tensor, TensorView* view);
};

const ExchangeTable* exchange;
// Unbound, since looking a method up costs as much as calling it. They are never released.
struct {
  py::handle is_neg, requires_grad, untyped_storage, storage_start, storage_bytes;
} methods;

char* address_of(PyObject* tensor) {
  TensorView view;
  if (exchange->view(tensor, &view) != 0) throw py::error_already_set();
  return view.data + view.byte_offset;
}

// A storage can shrink under its tensors, as when FSDP frees a parameter.
void check_inside_storage(PyObject* tensor, const char* data, int64_t bytes) {
  const py::object storage = call(methods.untyped_storage, tensor);
  const auto start = PyLong_AsSize_t(call(methods.storage_start, storage.ptr()).ptr());
  const auto size = PyLong_AsSize_t(call(methods.storage_bytes, storage.ptr()).ptr());
  if (!start || reinterpret_cast<uintptr_t>(data) + bytes > start + size) {
    throw py::value_error("a tensor reaches past the end of its memory");
  }
}

// For a launch from Python: the outputs, every address, and a bit for each that 16 does not divide.
py::object open_for_python(const Buffers& buffers, PyObject* const* operands, size_t count) {
  char* addresses[64];
  const py::tuple outputs = buffers.open(operands, count, addresses);
  py::tuple integers(buffers.size());
  uint64_t misaligned = 0;
  for (size_t k = 0; k < buffers.size(); ++k) {
    PyTuple_SET_ITEM(integers.ptr(), k, checked(PyLong_FromVoidPtr(addresses[k])).release().ptr());
    misaligned |= uint64_t{reinterpret_cast<uintptr_t>(addresses[k]) % 16 != 0} << k;
  }
  return checked(PyTuple_Pack(3, outputs.ptr(), integers.ptr(), py::int_(misaligned).ptr()));
}

}  // namespace

bool view_tensor(PyObject* tensor, TensorView& view) {
  if (exchange->view(tensor, &view) == 0) return view.data != nullptr;
  PyErr_Clear();
  return false;
}

bool is_negated(PyObject* tensor) { return call(methods.is_neg, tensor).ptr() == Py_True; }

bool requires_grad(PyObject* tensor) {
  PyObject* getter = methods.requires_grad.ptr();
  return checked(Py_TYPE(getter)->tp_descr_get(getter, tensor, nullptr)).ptr() == Py_True;
}

py::tuple Buffers::open(PyObject* const* operands, size_t count, char** addresses) const {
  if (count != operand_bytes.size()) throw py::value_error("the operands do not match the launch");
  for (size_t k = 0; k < count; ++k, ++addresses) {
    *addresses = operand_bytes[k] ? address_of(operands[k]) : nullptr;
    if (operand_bytes[k]) check_inside_storage(operands[k], *addresses, operand_bytes[k]);
  }
  py::tuple outputs(allocators.size());
  for (size_t k = 0; k < allocators.size(); ++k, ++addresses) {
    const auto& [allocate, arguments] = allocators[k];
    PyObject* output =
        allocate.is_none()
            ? Py_NewRef(operands[arguments[0].cast<size_t>()])
            : checked(PyObject_Call(allocate.ptr(), arguments.ptr(), nullptr)).release().ptr();
    PyTuple_SET_ITEM(outputs.ptr(), k, output);
    *addresses = address_of(output);
  }
  return outputs;
}

void bind_buffers(py::module_& module) {
  const py::module_ torch = py::module_::import("torch");
  const py::object tensor = torch.attr("Tensor"), storage = torch.attr("UntypedStorage");
  exchange = py::capsule(tensor.attr("__dlpack_c_exchange_api__")).get_pointer<ExchangeTable>();
  while (exchange && exchange->major_version != 1) {
    exchange = static_cast<const ExchangeTable*>(exchange->earlier_table);
  }
  if (!exchange || !exchange->view) throw py::import_error("this torch does not speak DLPack 1");
  const auto kept = [](py::object method) { return method.release(); };
  methods = {kept(tensor.attr("is_neg")), kept(tensor.attr("requires_grad")),
             kept(tensor.attr("untyped_storage")), kept(storage.attr("data_ptr")),
             kept(storage.attr("nbytes"))};

  py::class_<Buffers>(module, "Buffers")
      .def(py::init<decltype(Buffers::operand_bytes), decltype(Buffers::allocators)>())
      .def("opener", [](const Buffers& buffers) {
        if (buffers.size() > 64) throw py::value_error("too many operands for one launch");
        return fast_function([buffers](PyObject* const* operands, Py_ssize_t count) {
          return open_for_python(buffers, operands, count);
        });
      });
}

}  // namespace fm
