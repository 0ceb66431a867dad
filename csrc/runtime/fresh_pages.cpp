#include "runtime/fresh_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace fm {
namespace {

constexpr int64_t kSmallestAdvised = 512 << 10;
constexpr uintptr_t kHugePage = 2 << 20;
const uintptr_t kPage = sysconf(_SC_PAGESIZE);
// MADV_POPULATE_WRITE, of Linux 5.14, which older headers lack.
constexpr int kPopulateWrite = 23;

uintptr_t round_down(uintptr_t address, uintptr_t unit) { return address & -unit; }
uintptr_t round_up(uintptr_t address, uintptr_t unit) { return (address + unit - 1) & -unit; }

void advise(uintptr_t begin, uintptr_t end, uintptr_t unit, int advice) {
  begin = round_up(begin, unit);
  end = round_down(end, unit);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

}  // namespace

bool advise_fresh_pages(char* data, int64_t bytes) {
  if (bytes < kSmallestAdvised) return false;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(data), end = begin + bytes;
  // A heap grows and shrinks at its top, so the last page speaks for the rest.
  unsigned char mapped = 0;
  mincore(reinterpret_cast<void*>(round_down(end, kPage) - kPage), kPage, &mapped);
  if (mapped & 1) return false;
  advise(begin, end, kHugePage, MADV_HUGEPAGE);
  return true;
}

void map_small_pages(char* data, int64_t bytes, int part, int parts) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(data);
  const uintptr_t huge_begin = round_up(begin, kHugePage);
  const uintptr_t huge_end = std::max(huge_begin, round_down(begin + bytes, kHugePage));
  const uintptr_t from = begin + bytes * part / parts, to = begin + bytes * (part + 1) / parts;
  advise(from, std::min(to, huge_begin), kPage, kPopulateWrite);
  advise(std::max(from, huge_end), to, kPage, kPopulateWrite);
}

}  // namespace fm
