// Finds the plan of a call and runs it. fmkernels/_runtime/recorder.py makes plans.
#include <cmath>

#include "runtime/signature.h"

namespace fm {
namespace {

// The functions of Python's `math`, so that a guard comes out here as it did when it was recorded.
struct ScalarMath {
  static double absolute(double x) { return std::fabs(x); }
  static double single(double x) { return float(x); }
  static double sqrt(double x) { return std::sqrt(x); }
  static double exp(double x) { return std::exp(x); }
  static double expm1(double x) { return std::expm1(x); }
  static double log(double x) { return std::log(x); }
  static double power(double x, double exponent) { return std::pow(x, exponent); }
  static double sin_pi(double x) { return std::sin(M_PI * x); }
};

// Numbers are named by their places among: the call's, those read from its tensors, the constants
// and the instructions' results. Tensors by theirs among: the call's, and each launch's outputs.
class Plan {
 public:
  using Guard = std::pair<int, bool>;  // a number, and whether it must differ from zero
  using Launch = std::tuple<py::object, std::vector<int>, std::vector<int>>;

  Plan(std::vector<int> reads, std::vector<py::object> constants,
       const std::vector<InstructionSpec>& instructions, std::vector<Guard> guards,
       std::vector<Launch> launches, py::handle result)
      : reads_(std::move(reads)),
        constants_(std::move(constants)),
        instructions_(to_instructions(instructions)),
        guards_(std::move(guards)),
        launches_(std::move(launches)),
        result_(result) {
    for (const py::object& constant : constants_)
      constant_values_.push_back(constant.cast<double>());
  }

  // The result, or null if a guard fails. Nothing is launched before all guards have held.
  py::object run(Signature& call) const {
    ShortList<double, 512> values;
    for (size_t k = 0; k < call.numbers.size(); ++k) {
      values.push_back(PyFloat_AsDouble(call.numbers[k]));
    }
    for (int tensor : reads_) values.push_back(as_double(call.tensors[tensor]));
    std::copy(constant_values_.begin(), constant_values_.end(), values.extend(constants_.size()));
    for (const auto [operation, a, b, c] : instructions_) {
      values.push_back(evaluate<ScalarMath>(operation, values[a], values[b], values[c]));
    }
    for (const auto& [place, expected] : guards_) {
      if ((values[place] != 0) != expected) return {};
    }

    // Arguments and constants go on as they are, so that large integers stay exact.
    const auto number = [&](size_t place) {
      if (place < call.numbers.size()) return Py_NewRef(call.numbers[place]);
      const size_t constant = place - call.numbers.size() - reads_.size();
      if (constant < constants_.size()) return Py_NewRef(constants_[constant].ptr());
      return checked(PyFloat_FromDouble(values[place])).release().ptr();
    };
    for (const auto& [launch, number_places, tensor_places] : launches_) {
      py::tuple numbers(number_places.size());
      for (size_t k = 0; k < number_places.size(); ++k) {
        PyTuple_SET_ITEM(numbers.ptr(), k, number(number_places[k]));
      }
      ShortList<PyObject*, 32> arguments;
      arguments.push_back(numbers.ptr());
      for (int place : tensor_places) arguments.push_back(call.tensors[place]);
      const py::tuple outputs =
          checked(PyObject_Vectorcall(launch.ptr(), arguments.data(), arguments.size(), nullptr));
      for (py::handle output : outputs) call.tensors.add(output.ptr());
    }
    return result_.build(call, number);
  }

 private:
  // Made from ("tensor", place), ("number", place), ("record", place), ("constant", object),
  // ("tuple", (type, results)) or ("object", (type, results by name)).
  struct Result {
    explicit Result(py::handle spec) {
      const auto [kind, content] = spec.cast<std::pair<std::string, py::object>>();
      if (kind == "tensor") tensor = content.cast<int>();
      if (kind == "number") number = content.cast<int>();
      if (kind == "record") record = content.cast<int>();
      if (kind == "constant") constant = content;
      if (kind != "tuple" && kind != "object") return;
      const auto [container, parts] = content.cast<std::pair<py::object, py::object>>();
      type = container;
      for (py::handle part : parts) {
        if (kind == "object") names.push_back(py::reinterpret_borrow<py::object>(part));
        items.emplace_back(kind == "object" ? parts[part].ptr() : part);
      }
    }

    template <class Number>
    py::object build(const Signature& call, const Number& number_at) const {
      if (tensor >= 0) return py::reinterpret_borrow<py::object>(call.tensors[tensor]);
      if (record >= 0) return py::reinterpret_borrow<py::object>(call.records[record]);
      if (number >= 0) return py::reinterpret_steal<py::object>(number_at(number));
      if (constant) return constant;
      auto* made_type = reinterpret_cast<PyTypeObject*>(type.ptr());
      const py::object made = checked(
          made_type == &PyTuple_Type ? PyTuple_New(items.size())
          : names.empty() ? made_type->tp_alloc(made_type, items.size())
                          : PyBaseObject_Type.tp_new(made_type, py::tuple().ptr(), nullptr));
      for (size_t k = 0; k < items.size(); ++k) {
        py::object item = items[k].build(call, number_at);
        if (names.empty()) {
          PyTuple_SET_ITEM(made.ptr(), k, item.release().ptr());
        } else if (PyObject_GenericSetAttr(made.ptr(), names[k].ptr(), item.ptr()) != 0) {
          throw py::error_already_set();
        }
      }
      return made;
    }

    int tensor = -1, number = -1, record = -1;
    py::object constant, type;
    std::vector<py::object> names;
    std::vector<Result> items;
  };

  const std::vector<int> reads_;
  const std::vector<py::object> constants_;
  std::vector<double> constant_values_;
  const std::vector<Instruction> instructions_;
  const std::vector<Guard> guards_;
  const std::vector<Launch> launches_;
  const Result result_;
};

using KeyedPlan = std::pair<Key, std::shared_ptr<const Plan>>;

py::object run_if_it_fits(PyObject* capsule, Signature& call) {
  const auto* entry = static_cast<const KeyedPlan*>(PyCapsule_GetPointer(capsule, nullptr));
  if (!entry) throw py::error_already_set();
  return entry->first.matches(call) ? entry->second->run(call) : py::object();
}

// fmkernels/_runtime/plans.py holds the cache, and has the two functions that fill it.
struct Runner {
  py::dict cache, roles;
  py::object record, remember;

  py::object run(py::handle function, py::handle arguments, PyObject* backend,
                 PyObject* grad) const {
    Signature call(roles.ptr());
    call.constants.add(function.ptr());
    py::object result;
    if (call.add(backend) && call.add(grad) && call.add(arguments.ptr())) {
      const py::object hash = call.hash();
      const auto plans =
          py::reinterpret_borrow<py::object>(PyDict_GetItem(cache.ptr(), hash.ptr()));
      for (Py_ssize_t k = 0; plans && !result && k < PyTuple_Size(plans.ptr()); ++k) {
        result = run_if_it_fits(PyTuple_GET_ITEM(plans.ptr(), k), call);
      }
      if (!result) {
        py::list tensors;
        for (size_t k = 0; k < call.tensors.size(); ++k) tensors.append(call.tensors[k]);
        const auto plan = record(function, arguments, tensors).cast<std::shared_ptr<Plan>>();
        remember(hash, py::capsule(new KeyedPlan(Key(call), plan),
                                   [](void* entry) { delete static_cast<KeyedPlan*>(entry); }));
        result = plan->run(call);
      }
    }
    // A plan whose result is NotImplemented leaves the call to the function itself.
    if (result && result.ptr() != Py_NotImplemented) return result;
    return checked(PyObject_Call(function.ptr(), arguments.ptr(), nullptr));
  }
};

// Gives `run(function, arguments)`, which asks nothing of the thread's state.
py::object plain_runner(const Runner& runner) {
  return fast_function([runner](PyObject* const* parts, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(parts[1])) throw py::type_error("expected two arguments");
    return runner.run(parts[0], parts[1], Py_None, Py_None);
  });
}

// The same, but the function itself runs while a recording is under way or any of `watchers` is
// true, and the back end and the grad mode are part of the key.
py::object guarded_runner(const Runner& runner, py::object context, py::object is_grad_enabled,
                          std::vector<py::object> watchers) {
  const py::object backend = checked(PyUnicode_InternFromString("backend"));
  const py::object recorder = checked(PyUnicode_InternFromString("recorder"));
  return fast_function([=](PyObject* const* parts, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(parts[1])) throw py::type_error("expected two arguments");
    bool watched = !checked(PyObject_GetAttr(context.ptr(), recorder.ptr())).is_none();
    for (const py::object& watcher : watchers) {
      watched = watched || PyObject_IsTrue(checked(PyObject_CallNoArgs(watcher.ptr())).ptr());
    }
    if (watched) return checked(PyObject_Call(parts[0], parts[1], nullptr));
    return runner.run(parts[0], parts[1],
                      checked(PyObject_GetAttr(context.ptr(), backend.ptr())).ptr(),
                      checked(PyObject_CallNoArgs(is_grad_enabled.ptr())).ptr());
  });
}

}  // namespace

void bind_plans(py::module_& module) {
  module.def("native_method",
             [](py::handle function) { return checked(PyInstanceMethod_New(function.ptr())); });
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init<std::vector<int>, std::vector<py::object>, const std::vector<InstructionSpec>&,
                    std::vector<Plan::Guard>, std::vector<Plan::Launch>, py::handle>());
  py::class_<Runner>(module, "Runner")
      .def(py::init<py::dict, py::dict, py::object, py::object>())
      .def("plain", plain_runner)
      .def("guarded", guarded_runner);
}

}  // namespace fm
