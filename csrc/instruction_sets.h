// Each source in kernels/ is compiled once per instruction set, with FM_ISA as the namespace of its
// entry point. Everything else in those sources has internal linkage.
#pragma once

#include <string>
#include <vector>

#include "plan.h"

namespace fm {

using RunFused = void(const Plan&, const Arguments&);

namespace baseline {
RunFused run_fused;
}
namespace avx2 {
RunFused run_fused;
}
namespace avx512 {
RunFused run_fused;
}

struct InstructionSet {
  const char* name;
  RunFused* run_fused;
};

// Those that this processor runs, narrowest first.
const std::vector<InstructionSet>& supported_instruction_sets();

// The widest, unless another was selected.
const InstructionSet& instruction_set();
void select_instruction_set(const std::string& name);

}  // namespace fm
