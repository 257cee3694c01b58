// Preloaded into Python, this puts all that a call can point at into the heap that the guest shares: whatever comes
// from malloc, and the regions of kernels/memory.py. Blocks are powers of two, with a free list for each size.
#include <malloc.h>
#include <pthread.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>

#include "wire.h"

namespace {

constexpr size_t kPage = 4096;

// Just before the memory that is handed out.
struct Header {
  uintptr_t block;
  size_t log_size;
};

std::mutex mutex;
uintptr_t unused = kHeapStart, end, free_blocks[64];

bool is_shared(void* memory) { return uintptr_t(memory) >= kHeapStart && uintptr_t(memory) < end; }
Header& header_of(void* memory) { return static_cast<Header*>(memory)[-1]; }

void* allocate(size_t bytes, size_t alignment = sizeof(Header)) {
  const std::lock_guard lock(mutex);
  if (!end) end = map_heap();
  if (bytes > end - kHeapStart) return nullptr;
  alignment = std::max(alignment, sizeof(Header));
  const size_t log_size = 64 - __builtin_clzl(bytes + alignment), size = size_t{1} << log_size;
  uintptr_t block = free_blocks[log_size];
  if (block) {
    free_blocks[log_size] = *reinterpret_cast<uintptr_t*>(block);
  } else {
    if (size > end - unused) return nullptr;
    block = unused, unused += size;
  }
  void* memory = reinterpret_cast<void*>((block + alignment) / alignment * alignment);
  header_of(memory) = {block, log_size};
  return memory;
}

const int no_forks = pthread_atfork([] { fail("a forked child would share the heap"); }, nullptr, nullptr);

}  // namespace

extern "C" {

void* malloc(size_t bytes) { return allocate(bytes); }
void* memalign(size_t alignment, size_t bytes) { return allocate(bytes, alignment); }
void* aligned_alloc(size_t alignment, size_t bytes) { return allocate(bytes, alignment); }
int posix_memalign(void** memory, size_t alignment, size_t bytes) {
  return (*memory = allocate(bytes, alignment)) ? 0 : ENOMEM;
}

void* calloc(size_t count, size_t size) {
  void* memory = allocate(count * size);
  return memory ? std::memset(memory, 0, count * size) : nullptr;
}

size_t malloc_usable_size(void* memory) {
  if (!memory) return 0;
  return header_of(memory).block + (size_t{1} << header_of(memory).log_size) - uintptr_t(memory);
}

void free(void* memory) {
  if (!is_shared(memory)) return;
  const std::lock_guard lock(mutex);
  const auto [block, log_size] = header_of(memory);
  *reinterpret_cast<uintptr_t*>(block) = free_blocks[log_size];
  free_blocks[log_size] = block;
}

void* realloc(void* old, size_t bytes) {
  if (old && bytes <= malloc_usable_size(old)) return old;
  void* memory = allocate(bytes);
  if (memory && old) std::memcpy(memory, old, malloc_usable_size(old)), free(old);
  return memory;
}

void* mmap64(void* address, size_t bytes, int access, int flags, int file, off64_t offset) {
  if (flags != (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)) {
    return reinterpret_cast<void*>(syscall(SYS_mmap, address, bytes, access, flags, file, offset));
  }
  bytes = (bytes + kPage - 1) / kPage * kPage;
  void* memory = allocate(bytes, kPage);
  return memory && madvise(memory, bytes, MADV_REMOVE) == 0 ? memory : MAP_FAILED;  // which leaves zeros
}

int munmap(void* memory, size_t bytes) {
  return is_shared(memory) ? free(memory), 0 : syscall(SYS_munmap, memory, bytes);
}

}
