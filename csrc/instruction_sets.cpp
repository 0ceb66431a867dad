#include "instruction_sets.h"

#include <atomic>
#include <stdexcept>

#define FM_ROW_ENTRY_POINT(name, isa) isa::run_##name,
#define FM_ENTRY_POINTS(isa)                                                         \
  isa::run_elementwise, isa::run_prelude, isa::solve_assignment, isa::run_posterior, \
      FM_ROW_KERNELS(FM_ROW_ENTRY_POINT, isa)

namespace fm {
namespace {

std::vector<InstructionSet> detect() {
#if defined(__aarch64__)
  return {{"neon", FM_ENTRY_POINTS(baseline)}};
#else
  std::vector<InstructionSet> sets{{"baseline", FM_ENTRY_POINTS(baseline)}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back({"avx2", FM_ENTRY_POINTS(avx2)});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", FM_ENTRY_POINTS(avx512)});
  }
#endif
  return sets;
#endif
}

const std::vector<InstructionSet> supported = detect();
std::atomic<const InstructionSet*> selected = &supported.back();

}  // namespace

const std::vector<InstructionSet>& supported_instruction_sets() { return supported; }

const InstructionSet& instruction_set() { return *selected; }

void select_instruction_set(const std::string& name) {
  for (const InstructionSet& set : supported) {
    if (name == set.name) {
      selected = &set;
      return;
    }
  }
  throw std::invalid_argument("this processor has no instruction set named '" + name + "'");
}

}  // namespace fm
