// What a block runs on: one instruction set's primitives, and perhaps a pool of threads.
#pragma once

#include <algorithm>
#include <exception>
#include <mutex>

#include "blocks/scratch.h"
#include "primitives.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace seqserve {

// Softmax weights underflow all the time, and x86 takes a hundred cycles over each denormal.
// Every thread sets the same mode, or the bits would depend on which one ran a task.
class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | kFlushInputsAndResults); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushInputsAndResults = 0x8040;
  const unsigned saved_ = _mm_getcsr();
#endif
};

struct Machine {
  using Task = void (*)(void* data, size_t index);

  const Primitives& isa;
  void (*parallel_for)(const void* pool, Task, size_t count, void* data) = nullptr;
  const void* pool = nullptr;

  Machine alone() const { return {isa}; }
  Machine alone_unless(bool worth_threads) const { return worth_threads ? *this : alone(); }

  // Calls visit(i) for each i below count, in any order and on any thread.
  template <class Visit>
  void each(size_t count, const Visit& visit) const {
    if (!parallel_for || count < 2) {
      for (size_t i = 0; i < count; ++i) visit(i);
      return;
    }
    struct Shared {
      const Visit& visit;
      std::once_flag failed;
      std::exception_ptr error;
    } shared{visit, {}, {}};
    const Task task = [](void* data, size_t i) {
      Shared& state = *static_cast<Shared*>(data);
      [[maybe_unused]] const FlushDenormals mode;
      try {
        state.visit(i);
      } catch (...) {
        std::call_once(state.failed, [&] { state.error = std::current_exception(); });
      }
    };
    parallel_for(pool, task, count, &shared);
    if (shared.error) std::rethrow_exception(shared.error);
  }

  // Calls visit(first, count) on pieces of `size` that cover `total`.
  template <class Visit>
  void each_piece(size_t total, size_t size, const Visit& visit) const {
    each((total + size - 1) / size,
         [&](size_t i) { visit(i * size, std::min(size, total - i * size)); });
  }
};

// How the rows of a layer are cut into blocks, and what the threads share out.
//
// Narrow weights stay in the cache, so each thread takes whole blocks through the layer. Wide
// weights stream from memory once a block, so blocks are as tall as the L2 cache allows for their
// hidden rows, and threads split their columns.
struct Blocking {
  bool wide;
  size_t rows;

  explicit Blocking(size_t weight_bytes)
      : wide(weight_bytes > (size_t{512} << 10)), rows(wide ? 128 : 96) {}

  // Calls visit(machine, first, count) on blocks of nearly equal height.
  template <class Visit>
  void each(const Machine& machine, size_t total, const Visit& visit) const {
    if (!total) return;
    const size_t blocks = (total + rows - 1) / rows;
    const size_t height = round_up((total + blocks - 1) / blocks, 8);
    const Machine inner = machine.alone_unless(wide);
    machine.alone_unless(!wide).each_piece(
        total, height, [&](size_t first, size_t count) { visit(inner, first, count); });
  }
};

}  // namespace seqserve
