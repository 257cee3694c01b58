// What the two ends of the bridge agree on. Both are little-endian, with the same layout for api.h's structs.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

// One file is mapped here in both processes, so a pointer into it means the same in each.
constexpr uintptr_t kHeapStart = uintptr_t{1} << 44;

enum Function : int64_t { kRungName, kRungRunsHere, kSubnormalsAreFast, kOpen, kClose, kRun, kProgress };

// Each is answered with one int64_t.
struct Request {
  Function function;
  int64_t arguments[4];
};

constexpr int kNameBytes = 64;

[[noreturn]] inline void fail(const char* why) {
  std::fprintf(stderr, "bridge: %s\n", why);
  std::abort();
}

inline int inherited(const char* variable) {
  const char* descriptor = std::getenv(variable);
  return descriptor ? std::atoi(descriptor) : -1;
}

// Returns where it ends.
inline uintptr_t map_heap() {
  const int file = inherited("BRIDGE_HEAP");
  const off_t bytes = lseek(file, 0, SEEK_END);
  void* const start = reinterpret_cast<void*>(kHeapStart);
  if (mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != start) fail("cannot map the heap");
  return kHeapStart + bytes;
}
