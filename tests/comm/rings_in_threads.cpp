// Threads stand for ranks, since a thread sanitizer sees one process. They exchange messages of
// many sizes through small rings, and check every byte. Exits with 1 for a wrong one.

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "cpu/rings.h"

namespace {

using dynemb::cpu::AllToAll;
using dynemb::cpu::Ring;

constexpr int kRanks = 4, kRounds = 60;
constexpr int64_t kRingBytes = 1024;

// From nothing to several times a ring, and seldom a multiple of the label's size.
int64_t size_of(int round, int from, int to) {
  const int64_t mixed = (round * 7919 + from * 104729 + to * 1299709) % 4001;
  return mixed % 5 == 0 ? 0 : mixed;
}

void append_message(std::vector<char>& bytes, int round, int from, int to) {
  for (int64_t i = 0; i < size_of(round, from, to); ++i) {
    bytes.push_back(static_cast<char>(i * 31 + round * 17 + from * 5 + to));
  }
}

bool receives_every_byte(char* memory, int rank) {
  bool right = true;
  for (int round = 0; round < kRounds; ++round) {
    std::vector<char> message, expected;
    std::vector<int64_t> send_sizes, recv_sizes;
    for (int peer = 0; peer < kRanks; ++peer) {
      append_message(message, round, rank, peer);
      append_message(expected, round, peer, rank);
      send_sizes.push_back(size_of(round, rank, peer));
      recv_sizes.push_back(size_of(round, peer, rank));
    }
    std::vector<char> received(expected.size());
    AllToAll transfer(memory, kRingBytes, rank, round % 2, message.data(), send_sizes,
                      received.data(), recv_sizes);
    while (!transfer.advance(0.001)) {
    }
    right &= received == expected;
  }
  return right;
}

}  // namespace

int main() {
  std::vector<Ring> memory(kRanks * kRanks * kRingBytes / sizeof(Ring));
  std::atomic<int> wrong = 0;
  std::vector<std::thread> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back([&, rank] {
      if (!receives_every_byte(reinterpret_cast<char*>(memory.data()), rank)) wrong = 1;
    });
  }
  for (std::thread& rank : ranks) rank.join();
  return wrong;
}
