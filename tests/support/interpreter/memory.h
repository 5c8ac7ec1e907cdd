// What a block can reach. Every access is checked, and what is not yet written reads as NaN.
#include <cstring>
#include <deque>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

constexpr int POISON = 255;
constexpr u32 SHARED_START = 1024;  // as in program.py

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

struct Tensor {
  u64 start, on_host, size;
};
inline std::map<u64, Tensor> tensors;  // by their ends
inline std::vector<uint8_t> shared_bytes;

inline void* global(u64 address, u32 size, u32 alignment) {
  auto tensor = tensors.upper_bound(address);
  bool inside = tensor != tensors.end() && tensor->second.start <= address;
  require(inside && address + size <= tensor->first, "a global address is in no tensor");
  require(address % alignment == 0, "a global address is misaligned");
  return reinterpret_cast<void*>(address - tensor->second.start + tensor->second.on_host);
}
inline void* global(u64 address, u32 size) { return global(address, size, size); }

inline void* shared(u64 address, u32 size) {
  u64 offset = u32(address - SHARED_START);
  require(offset + size <= shared_bytes.size(), "a shared address is out of bounds");
  require(offset % size == 0, "a shared address is misaligned");
  return &shared_bytes[offset];
}

struct Barrier {
  u32 arrivals, left, phase;
};
inline std::map<u32, Barrier> barriers;
inline u64 progress;  // counts whatever could end another warp's wait

inline Barrier& barrier_at(u32 address) {
  require(barriers.contains(address), "an mbarrier was never initialised");
  return barriers[address];
}

inline void arrive(u32 address) {
  Barrier& own = barrier_at(address);
  if (--own.left == 0) own = {own.arrivals, own.arrivals, own.phase ^ 1};
  progress++;
}

// A thread's `cp.async`s. Each spoils its target at once, and fills it as late as it may.
struct Copies {
  struct Copy {
    u32 target, size, real;  // with no size, it arrives at the barrier `target`
    void* source;
  };
  std::deque<Copy> queue;
  int arrivals = 0;

  void start(u32 target, u64 source, u32 size, u32 real) {
    require(real <= size, "a copy reads more than it writes");
    void* on_host = real ? global(source, real, size) : nullptr;
    std::memset(shared(target, size), POISON, size);
    queue.push_back({target, size, real, on_host});
  }

  void arrive_later(u32 address) {
    queue.push_back({address, 0, 0, nullptr});
    arrivals++;
  }

  // Up to the next arrival.
  void finish_some() {
    for (; !queue.empty() && queue.front().size; queue.pop_front()) {
      auto [target, size, real, source] = queue.front();
      std::memset(shared(target, size), 0, size);
      if (real) std::memcpy(shared(target, size), source, real);
    }
    if (queue.empty()) return;
    arrive(queue.front().target);
    queue.pop_front();
    arrivals--;
  }
};
