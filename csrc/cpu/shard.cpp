// Kernels that reach one shard by key, outside a training step.
#include <sys/mman.h>

#include "cpu/kernels.h"
#include "cpu/launch.h"
#include "cpu/probing.h"
#include "cpu/rows.h"

namespace dynemb::cpu {
namespace {

// Takes a stored key out of the index.
void unlink(const Index& index, int64_t key) {
  for (int64_t b = index.home(key);; b = index.next(b)) {
    Bucket& bucket = index.buckets[b];
    for (int lane = 0; lane < Bucket::kLanes; ++lane) {
      if (bucket.rows[lane] == 0 || bucket.keys[lane] != key) continue;
      bucket.rows[lane] = 0;
      return;
    }
    --bucket.overflow;
  }
}

void move_record(const Pages& pages, int64_t to, int64_t from) {
  if (pages.row_bytes != 0) memcpy(pages.at<char>(to), pages.at<char>(from), pages.row_bytes);
}

}  // namespace

void advise_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t begin = (address + kHuge - 1) / kHuge * kHuge;
  const uintptr_t end = (address + bytes) / kHuge * kHuge;
  // Only advice: a kernel that refuses it costs speed and nothing else.
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void owners(const int64_t* keys, int64_t n, int world, int64_t* out, int threads) {
  Ranges ranges;
  ranges.add(0, 0, n);
  ranges.run(threads, [&](Range r) {
    for (int64_t i = r.begin; i < r.end; ++i) out[i] = owner_of(keys[i], world);
  });
}

void find(const Shard& shard, const int64_t* keys, int64_t n, int64_t* rows, int threads) {
  Ranges ranges;
  ranges.add(0, 0, n);
  ranges.run(threads, [&](Range r) {
    find_all(
        shard.index, r.end - r.begin, [&](int64_t i) { return keys[r.begin + i]; }, rows + r.begin);
  });
}

void reindex(Shard& shard) {
  const Index& index = shard.index;
  const auto key_at = [&](int64_t row) { return *shard.keys.at<int64_t>(row); };
  for (int64_t row = 0; row < shard.size; ++row) {
    const int64_t ahead = std::min(row + kEntriesAhead, shard.size - 1);
    prefetch(index.buckets + index.home(key_at(ahead)));
    link(index, key_at(row), row);
  }
}

void insert(Shard& shard, const int64_t* keys, int64_t n, int64_t* rows) {
  find_each(shard.index, keys, n, [&](int64_t i, int64_t row) {
    if (row == kAbsent) {
      row = append(shard, keys[i]);
      initialise_state(shard, row);
    }
    shard.mark_changed(row);
    rows[i] = row;
  });
}

void swap_rows(Shard& shard, const int64_t* rows, const int64_t* others, int64_t n) {
  for (int64_t i = 0; i < n; ++i) {
    shard.for_each_field([&](const Pages& pages) {
      if (pages.row_bytes == 0) return;
      char* record = pages.at<char>(rows[i]);
      std::swap_ranges(record, record + pages.row_bytes, pages.at<char>(others[i]));
    });
    for (const int64_t row : {rows[i], others[i]}) {
      unlink(shard.index, *shard.keys.at<int64_t>(row));
      link(shard.index, *shard.keys.at<int64_t>(row), row);
    }
  }
}

void gather(const Pages& pages, const int64_t* rows, int64_t n, char* out, int threads) {
  Ranges ranges;
  ranges.add(0, 0, n);
  ranges.run(threads, [&](Range r) {
    for (int64_t i = r.begin; i < r.end; ++i) {
      prefetch(pages.at<char>(rows[std::min(i + kRowsAhead, n - 1)]), pages.row_bytes);
      memcpy(out + i * pages.row_bytes, pages.at<char>(rows[i]), pages.row_bytes);
    }
  });
}

void scatter(const Pages& pages, const int64_t* rows, int64_t n, const char* values) {
  for (int64_t i = n - 1; i >= 0; --i) {
    memcpy(pages.at<char>(rows[i]), values + i * pages.row_bytes, pages.row_bytes);
  }
}

void erase(Shard& shard, const int64_t* keys, int64_t n) {
  find_each(shard.index, keys, n, [&](int64_t i, int64_t row) {
    if (row == kAbsent) return;
    unlink(shard.index, keys[i]);
    const int64_t last = --shard.size;
    if (row == last) return;
    const int64_t moved = *shard.keys.at<int64_t>(last);
    unlink(shard.index, moved);
    link(shard.index, moved, row);
    shard.for_each_field([&](const Pages& pages) { move_record(pages, row, last); });
  });
}

}  // namespace dynemb::cpu
