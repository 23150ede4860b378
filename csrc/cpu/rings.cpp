#include "cpu/rings.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <thread>

namespace dynemb::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// The reader can start on one piece while the next is written.
constexpr int64_t kPieceBytes = 64 << 10;

// Waking takes longer than most waits last. So a rank first only offers its core to others.
void pause_after(Clock::duration idle) {
  if (idle < 2ms) return std::this_thread::yield();
  std::this_thread::sleep_for(idle < 20ms ? 50us : 500us);
}

}  // namespace

AllToAll::AllToAll(char* memory, int64_t ring_bytes, int rank, int kind, const char* message,
                   const std::vector<int64_t>& sent, char* received,
                   const std::vector<int64_t>& expected)
    : capacity_(ring_bytes - sizeof(Ring)) {
  const int world = static_cast<int>(sent.size());
  const auto ring = [&](int64_t from, int64_t to) {
    return reinterpret_cast<Ring*>(memory + (from * world + to) * ring_bytes);
  };
  char* out = const_cast<char*>(message);
  for (int peer = 0; peer < world; out += sent[peer], received += expected[peer], ++peer) {
    if (peer == rank) {
      std::copy_n(out, sent[peer], received);
      continue;
    }
    open_.push_back({ring(rank, peer), peer, true, out, sent[peer], sent[peer] << 8 | kind});
    open_.push_back(
        {ring(peer, rank), peer, false, received, expected[peer], expected[peer] << 8 | kind});
  }
}

// Copies one piece into the ring or out of it, and says whether it could.
bool AllToAll::move(Stream& s) const {
  std::atomic<int64_t>& mine = s.sends ? s.ring->written : s.ring->read;
  const int64_t at = mine.load(std::memory_order_relaxed);
  const int64_t limit = s.sends ? s.ring->read.load(std::memory_order_acquire) + capacity_
                                : s.ring->written.load(std::memory_order_acquire);
  const bool in_label = s.done < 0;
  const int64_t left = in_label ? -s.done : s.size - s.done;
  const int64_t bytes = std::min({left, limit - at, capacity_ - at % capacity_, kPieceBytes});
  if (bytes == 0) return false;
  char* label_end = reinterpret_cast<char*>((s.sends ? &s.label : &s.label_read) + 1);
  char* ours = (in_label ? label_end : s.data) + s.done;
  char* shared = reinterpret_cast<char*>(s.ring + 1) + at % capacity_;
  std::memcpy(s.sends ? shared : ours, s.sends ? ours : shared, bytes);
  mine.store(at + bytes, std::memory_order_release);
  s.done += bytes;
  if (!s.sends && s.done == 0 && s.label_read != s.label) {
    throw std::runtime_error("another rank sent a message that this one did not expect");
  }
  return true;
}

bool AllToAll::advance(double seconds) {
  const Clock::time_point start = Clock::now();
  Clock::time_point last_move = start;
  while (!open_.empty()) {
    bool moved = false;
    for (Stream& stream : open_) moved |= move(stream);
    const auto is_done = [](const Stream& stream) { return stream.done == stream.size; };
    open_.erase(std::remove_if(open_.begin(), open_.end(), is_done), open_.end());
    const Clock::time_point now = Clock::now();
    if (moved) {
      last_move = now;
    } else if (now - start > std::chrono::duration<double>(seconds)) {
      return false;
    } else {
      pause_after(now - last_move);
    }
  }
  return true;
}

std::vector<int> AllToAll::awaited() const {
  std::vector<int> peers;
  for (const Stream& stream : open_) {
    if (peers.empty() || peers.back() != stream.peer) peers.push_back(stream.peer);
  }
  return peers;
}

}  // namespace dynemb::cpu
