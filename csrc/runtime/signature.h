// Splits a call's arguments into tensors, numbers, and a key for all else that a plan assumes.
// `_with_symbols` in fmkernels/_runtime/recorder.py walks arguments in the same order.
#pragma once

#include "runtime/tensors.h"

namespace fm {

// A list that needs no allocation while it is short.
template <class T, int Capacity>
class ShortList {
 public:
  ShortList() = default;
  ShortList(const ShortList&) = delete;
  T* data() const { return data_; }
  size_t size() const { return size_; }
  T& operator[](size_t index) const { return data_[index]; }
  void push_back(T value) { *extend(1) = value; }

  // Room for `count` more items.
  T* extend(size_t count) {
    if (size_ + count > capacity_) {
      std::vector<T> larger(capacity_ = 2 * (size_ + count));
      std::copy_n(data_, size_, larger.data());
      heap_ = std::move(larger);
      data_ = heap_.data();
    }
    size_ += count;
    return data_ + size_ - count;
  }

 private:
  T local_[Capacity];
  std::vector<T> heap_;
  T* data_ = local_;
  size_t size_ = 0, capacity_ = Capacity;
};

// Holds a reference to each of its objects: a launch lets other threads run.
class Objects : public ShortList<PyObject*, 32> {
 public:
  void add(PyObject* object) { push_back(Py_NewRef(object)); }
  ~Objects() {
    for (size_t k = 0; k < size(); ++k) Py_DECREF((*this)[k]);
  }
};

// How arguments of a registered type count. Matches `Role` in fmkernels/_runtime/recorder.py.
enum class Role { kTensor, kRecord, kConstant, kSizes };

class Signature {
 public:
  // `roles` maps types to roles.
  explicit Signature(PyObject* roles) : roles_(roles) {}

  // False if no key can describe it.
  bool add(PyObject* argument) {
    PyTypeObject* type = Py_TYPE(argument);
    if (argument == Py_None || type == &PyBool_Type) return add_identity(argument);
    if (type == &PyUnicode_Type) return add_text(argument);
    if (PyFloat_Check(argument) || type == &PyLong_Type) {
      int overflow = 0;
      if (type == &PyLong_Type) PyLong_AsLongLongAndOverflow(argument, &overflow);
      numbers.add(argument);
      return !overflow && add_identity(type == &PyLong_Type ? &PyLong_Type : &PyFloat_Type);
    }
    if (type == &PyTuple_Type || type == &PyList_Type) return add_items(argument);
    PyObject* role = PyDict_GetItem(roles_, reinterpret_cast<PyObject*>(type));
    if (!role) return false;
    switch (static_cast<Role>(PyLong_AsLong(role))) {
      case Role::kTensor:
        return add_tensor(argument);
      case Role::kRecord:
        return PyTuple_Check(argument) ? add_items(argument) : add_attributes(argument);
      case Role::kSizes:
        return add_sizes(argument);
      case Role::kConstant:
        constants.add(argument);
        return add_identity(type);
    }
    return false;
  }

  // Of all that is described. Plans under one hash tell their own calls by `Key::matches`.
  py::object hash() const {
    uint64_t hash = 0;
    const auto mix = [&](uint64_t word) { hash = ((hash << 5 | hash >> 59) ^ word) * kOddFactor; };
    for (size_t k = 0; k < words.size(); ++k) mix(words[k]);
    for (size_t k = 0; k < constants.size(); ++k) mix(py::hash(constants[k]));
    return checked(PyLong_FromUnsignedLongLong(hash >> 4));
  }

  ShortList<int64_t, 256> words;
  Objects constants;  // compared by Python's rules
  Objects tensors;    // each once
  Objects numbers;
  Objects records;  // but not those that are tuples

 private:
  // Each argument begins with an aligned address that is never reused, or with a tagged word.
  enum Tag : int64_t { kText = 1, kTensor, kRepeatedTensor };

  bool add_identity(const void* immortal) {
    words.push_back(reinterpret_cast<intptr_t>(immortal));
    return true;
  }

  bool add_text(PyObject* text) {
    if (!PyUnicode_Check(text) || !PyUnicode_IS_ASCII(text)) return false;
    const int64_t length = PyUnicode_GET_LENGTH(text);
    int64_t* to = words.extend(2 + length / 8);
    to[0] = length << 8 | kText;
    to[1 + length / 8] = 0;
    std::memcpy(to + 1, PyUnicode_DATA(text), length);
    return true;
  }

  bool add_items(PyObject* sequence) {
    if (++containers_ > kMostContainers) return false;
    add_identity(Py_TYPE(sequence));
    words.push_back(PySequence_Fast_GET_SIZE(sequence));
    for (Py_ssize_t k = 0; k < PySequence_Fast_GET_SIZE(sequence); ++k) {
      if (!add(PySequence_Fast_GET_ITEM(sequence, k))) return false;
    }
    return true;
  }

  bool add_attributes(PyObject* record) {
    if (++containers_ > kMostContainers) return false;
    records.add(record);
    const py::object attributes = checked(PyObject_GenericGetDict(record, nullptr));
    add_identity(Py_TYPE(record));
    words.push_back(PyDict_GET_SIZE(attributes.ptr()));
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(attributes.ptr(), &at, &name, &value);) {
      if (!add_text(name) || !add(value)) return false;
    }
    return true;
  }

  bool add_sizes(PyObject* sizes) {
    add_identity(Py_TYPE(sizes));
    words.push_back(PyTuple_GET_SIZE(sizes));
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(sizes); ++k) {
      PyObject* size = PyTuple_GET_ITEM(sizes, k);
      int overflow = 1;
      if (PyLong_Check(size)) words.push_back(PyLong_AsLongLongAndOverflow(size, &overflow));
      if (overflow) return false;
    }
    return true;
  }

  bool add_tensor(PyObject* tensor) {
    for (size_t k = 0; k < tensors.size(); ++k) {
      if (tensors[k] != tensor) continue;
      words.push_back(k << 8 | kRepeatedTensor);
      return true;
    }
    tensors.add(tensor);
    const bool differentiated = requires_grad(tensor);
    TensorView view;
    if (is_negated(tensor) || !view_tensor(tensor, view)) return false;
    int64_t* to = words.extend(2 + 2 * view.rank);
    to[0] = int64_t{view.dtype} << 24 | view.rank << 9 | differentiated << 8 | kTensor;
    to[1] = int64_t{view.device_type} << 32 | uint32_t(view.device_index);
    std::copy_n(view.sizes, view.rank, to + 2);
    std::copy_n(view.strides, view.rank, to + 2 + view.rank);
    return std::find(view.sizes, view.sizes + view.rank, 0) == view.sizes + view.rank;
  }

  static constexpr int kMostContainers = 256;  // which also ends a list that holds itself
  static constexpr uint64_t kOddFactor = 0x9E3779B97F4A7C15;
  PyObject* const roles_;
  int containers_ = 0;
};

// A signature's words and constants, kept.
class Key {
 public:
  explicit Key(const Signature& call)
      : words_(call.words.data(), call.words.data() + call.words.size()) {
    for (size_t k = 0; k < call.constants.size(); ++k) {
      constants_.push_back(py::reinterpret_borrow<py::object>(call.constants[k]));
    }
  }

  bool matches(const Signature& call) const {
    if (!std::equal(words_.begin(), words_.end(), call.words.data(),
                    call.words.data() + call.words.size())) {
      return false;
    }
    for (size_t k = 0; k < constants_.size(); ++k) {
      const py::handle other = call.constants[k];
      if (!constants_[k].is(other) && !constants_[k].equal(other)) return false;
    }
    return true;
  }

 private:
  std::vector<int64_t> words_;
  std::vector<py::object> constants_;
};

}  // namespace fm
