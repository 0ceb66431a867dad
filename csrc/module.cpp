#include "bindings.h"

PYBIND11_MODULE(_C, module) {
  fm::bind_buffers(module);
  fm::bind_plans(module);
  fm::bind_elementwise(module);
  fm::bind_assignment(module);
  fm::bind_posterior(module);
  fm::bind_rows(module);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : fm::supported_instruction_sets()) names.push_back(set.name);
    return names;
  });
  module.def("instruction_set", [] { return fm::instruction_set().name; });
  module.def("select_instruction_set", fm::select_instruction_set);
}
