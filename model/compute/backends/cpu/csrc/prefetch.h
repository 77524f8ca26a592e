// Software prefetching, spread a little at a time over a kernel's inner loop.
//
// A core that reads one contiguous stream is limited by one hardware prefetcher. Fetching cache
// lines from several streams in turn keeps several busy, and reads about 1.5 times as fast.
#pragma once

#include "vector.h"

constexpr int CACHE_LINE = 64;

// For a piece of a long row. The CPU doesn't prefetch such pieces by itself, because each is on another page.
INLINE void prefetch_floats(const float* first, int count) {
  for (int i = 0; i < count; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(first + i, 0, 2);
}

template <int Streams>
struct Prefetcher {
  const char* streams[Streams];
  int step = 0;  // the bytes of each stream that one call to `fetch` asks for
  int due = 0, fetched = 0;

  INLINE void fetch() {
    // `volatile` keeps the addresses out of the registers that the kernel needs.
    for (due += step; fetched < due; fetched += CACHE_LINE)
      UNROLL for (const char* const volatile& stream : streams) __builtin_prefetch(stream + fetched, 0, 2);
  }
};
