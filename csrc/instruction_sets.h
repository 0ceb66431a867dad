// Each source in kernels/ is compiled once per instruction set, with FM_ISA as the namespace of its
// entry point. Everything else in those sources has internal linkage.
#pragma once

#include <string>
#include <vector>

#include "assignment.h"
#include "plan.h"
#include "posterior.h"

namespace fm {

using RunFused = void(const Plan&, const Arguments&);
// Returns the total cost: NaN if an entry is not finite, or if the solve was cancelled.
using SolveAssignment = double(const AssignmentProblem&);
using RunPosterior = void(const PosteriorProblem&);

namespace baseline {
RunFused run_fused;
SolveAssignment solve_assignment;
RunPosterior run_posterior;
}  // namespace baseline
namespace avx2 {
RunFused run_fused;
SolveAssignment solve_assignment;
RunPosterior run_posterior;
}  // namespace avx2
namespace avx512 {
RunFused run_fused;
SolveAssignment solve_assignment;
RunPosterior run_posterior;
}  // namespace avx512

struct InstructionSet {
  const char* name;
  RunFused* run_fused;
  SolveAssignment* solve_assignment;
  RunPosterior* run_posterior;
};

// Those that this processor runs, narrowest first.
const std::vector<InstructionSet>& supported_instruction_sets();

// The widest, unless another was selected.
const InstructionSet& instruction_set();
void select_instruction_set(const std::string& name);

}  // namespace fm
