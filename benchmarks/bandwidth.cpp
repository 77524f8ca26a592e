// How fast all the cores together can read memory: the limit of decode.
//
//   c++ -O2 -march=native -pthread benchmarks/bandwidth.cpp -o bandwidth && ./bandwidth THREADS
//
// Each thread sums its part of 1 GiB in huge pages, as 1, 2, 4 or 8 streams. Each figure is the
// median of the rounds, and the best of them is the bandwidth.

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

typedef long Line __attribute__((vector_size(64)));
constexpr size_t LINES = (1 << 30) / sizeof(Line);
constexpr int ROUNDS = 15;

template <int Streams>
void read_part(const Line* part, size_t lines) {
  const size_t length = (lines / Streams - 1) | 1;  // An odd length keeps the streams in different cache sets.
  Line sum{};
  for (size_t i = 0; i < length; i++)
#pragma GCC unroll 8
    for (int s = 0; s < Streams; s++) sum += part[s * length + i];
  [[maybe_unused]] volatile Line kept = sum;
}

template <int Streams>
void measure(const Line* memory, int threads) {
  std::vector<double> rates;
  for (int round = 0; round < ROUNDS; round++) {
    const auto began = std::chrono::steady_clock::now();
    std::vector<std::thread> readers;
    for (int t = 0; t < threads; t++)
      readers.emplace_back(read_part<Streams>, memory + LINES / threads * t, LINES / threads);
    for (std::thread& reader : readers) reader.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
    rates.push_back(LINES * sizeof(Line) / taken.count() / 1e9);
  }
  std::sort(rates.begin(), rates.end());
  std::printf("%d streams: %.1f GB/s (%.1f to %.1f)\n", Streams, rates[ROUNDS / 2], rates.front(), rates.back());
}

int main(int count, char** arguments) {
  const int threads = count == 2 ? std::atoi(arguments[1]) : 0;
  if (threads < 1) return std::fputs("Give the number of threads.\n", stderr), 2;
  void* memory = mmap(nullptr, LINES * sizeof(Line), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return std::perror("mmap"), 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, LINES * sizeof(Line), MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, LINES * sizeof(Line));
  const Line* lines = static_cast<const Line*>(memory);
  measure<1>(lines, threads), measure<2>(lines, threads), measure<4>(lines, threads), measure<8>(lines, threads);
}
