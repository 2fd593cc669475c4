#include "blocks/scratch.h"

#include <cstdint>
#include <new>

namespace seqserve {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kLargestKept = 0;  // every buffer has its exact size, so an overrun is seen
#else
constexpr size_t kLargestKept = size_t{8} << 20;
#endif

void release(void* data) { operator delete(data, std::align_val_t{kLine}); }

// A stack, so that a block finds the buffers that it used last time still in the cache.
struct Spares {
  struct Buffer {
    void* data;
    size_t bytes;
  };
  static constexpr size_t kMost = 24;
  Buffer buffers[kMost];
  size_t count = 0;

  ~Spares() {
    while (count) release(buffers[--count].data);
  }
};

thread_local Spares thread_spares;

}  // namespace

Scratch::Scratch(size_t bytes) {
  if (!bytes) return;
  Spares& spares = thread_spares;
  if (spares.count && bytes <= kLargestKept) {
    const auto spare = spares.buffers[--spares.count];
    if (spare.bytes >= bytes) {
      data_ = spare.data, bytes_ = spare.bytes;
      return;
    }
    release(spare.data);
  }
  data_ = operator new(bytes, std::align_val_t{kLine});
  bytes_ = bytes;
}

Scratch::~Scratch() {
  if (!data_) return;
  Spares& spares = thread_spares;
  if (bytes_ > kLargestKept || spares.count == Spares::kMost) {
    release(data_);
  } else {
    spares.buffers[spares.count++] = {data_, bytes_};
  }
}

}  // namespace seqserve
