// Each kernel.cpp is compiled once per instruction set, with FM_ISA as the namespace of its
// entry point. Everything else in those sources has internal linkage.
#pragma once

#include <string>
#include <vector>

#include "assignment/problem.h"
#include "elementwise/pass.h"
#include "posterior/problem.h"
#include "rows/problem.h"

namespace fm {

using RunElementwise = void(const Pass&, const Arguments&);
using RunPrelude = void(const Prelude&, char* const* buffers, const double* numbers, int threads);
// Returns the total cost: NaN if an entry is not finite, or if the solve was cancelled.
using SolveAssignment = double(const AssignmentProblem&);
using RunPosterior = void(const PosteriorProblem&);

#define FM_DECLARE_ROW_KERNEL(name, declarator) RunRows declarator run_##name;
#define FM_DECLARE_ENTRY_POINTS(isa)      \
  namespace isa {                         \
  RunElementwise run_elementwise;         \
  RunPrelude run_prelude;                 \
  SolveAssignment solve_assignment;       \
  RunPosterior run_posterior;             \
  FM_ROW_KERNELS(FM_DECLARE_ROW_KERNEL, ) \
  }

FM_DECLARE_ENTRY_POINTS(baseline)
FM_DECLARE_ENTRY_POINTS(avx2)
FM_DECLARE_ENTRY_POINTS(avx512)

struct InstructionSet {
  const char* name;
  RunElementwise* run_elementwise;
  RunPrelude* run_prelude;
  SolveAssignment* solve_assignment;
  RunPosterior* run_posterior;
  FM_ROW_KERNELS(FM_DECLARE_ROW_KERNEL, *)
};

// Those that this processor runs, narrowest first.
const std::vector<InstructionSet>& supported_instruction_sets();

// The widest, unless another was selected.
const InstructionSet& instruction_set();
void select_instruction_set(const std::string& name);

}  // namespace fm
