// An all-to-all between processes that map the same memory, through one ring for each ordered pair.
//
// A ring is small enough to stay in the processor's cache, and a longer message streams through it.
// All-zero memory is a set of empty rings.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace dynemb::cpu {

// Its bytes follow it. Each count has one writer, and cache lines of its own.
struct Ring {
  alignas(128) std::atomic<int64_t> written;
  alignas(128) std::atomic<int64_t> read;
};
static_assert(std::atomic<int64_t>::is_always_lock_free);

class AllToAll {
 public:
  // `memory` has `world * world` rings of `ring_bytes` each, heads included. Sizes are in bytes.
  // Both ends of a message must give it the same size and `kind`, which is below 256.
  AllToAll(char* memory, int64_t ring_bytes, int rank, int kind, const char* message,
           const std::vector<int64_t>& sent, char* received, const std::vector<int64_t>& expected);

  // Works until all is sent and received, which returns true, or for about that long. Throws if a
  // rank has sent what this one does not expect.
  bool advance(double seconds);
  // The ranks that have yet to take or give something.
  std::vector<int> awaited() const;

 private:
  // One message to or from one rank. A label goes first, with its kind and size.
  struct Stream {
    Ring* ring;
    int peer;
    bool sends;
    char* data;
    int64_t size, label;
    int64_t label_read = 0;
    int64_t done = -static_cast<int64_t>(sizeof(label));
  };

  bool move(Stream& stream) const;

  int64_t capacity_;
  std::vector<Stream> open_;
};

}  // namespace dynemb::cpu
