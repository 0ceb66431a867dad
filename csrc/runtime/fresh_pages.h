// Page faults on a freshly allocated output can cost several times the pass that fills it.
// Both functions only give advice, which the kernel is free to refuse.
#pragma once

#include <cstdint>

namespace fm {

// Asks for huge pages wherever they fit. Returns false if the memory is small or already mapped.
bool advise_fresh_pages(char* data, int64_t bytes);

// Maps, in one system call each, the small pages before and after those huge ones.
// Each of `parts` threads does its own `part`.
void map_small_pages(char* data, int64_t bytes, int part, int parts);

}  // namespace fm
