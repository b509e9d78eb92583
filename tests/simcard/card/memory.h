// A card's memory and pinned host memory, and the check of each access against the earlier ones.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>

#include "extent.h"
#include "timing.h"

namespace simcard {

// Memory that holds no value yet is filled with this. It is NaN in every floating-point type.
constexpr char POISON = '\xFF';

struct Access {
  Tick tick;
  bool writes;
  Extent extent;
  std::string op;
};

struct Block {
  c10::DataPtr memory;
  int64_t nbytes;  // as torch's allocator would round it
  c10::Device device;
  size_t stream;  // the one on which it was allocated
  std::vector<Access> accesses;
  std::set<size_t> recorded_streams;
};

struct Card {
  c10::CachingAllocator::Stat bytes;
  double usable_fraction = 1;
  bool has_context = false;
};

inline Card cards[MOST_CARDS];
inline c10::CachingAllocator::Stat pinned_bytes;
inline auto& pinned_addresses = forever<std::set<const void*>>();

// torch's allocator gives a freed block to the next allocation on the stream that it came from.
struct Freed {
  int64_t last_own_use = 0;
  std::vector<Access> by_other_streams;
};
inline auto& freed_on_stream = forever<std::map<size_t, Freed>>();

inline int64_t card_bytes() {
  return int64_t(std::stod(getenv("SIMCARD_GIB")) * (1 << 30));
}

inline void forget_copies_of(const Block* block);

inline void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  Locked locked;
  if (block->device.is_cpu()) {
    pinned_addresses.erase(block->memory.get());
    pinned_bytes.decrease(block->nbytes);
    forget_copies_of(block.get());
    return;
  }
  cards[block->device.index()].bytes.decrease(block->nbytes);
  Freed& freed = freed_on_stream[block->stream];
  for (Access& access : block->accesses) {
    if (access.tick.stream == block->stream)
      freed.last_own_use = std::max(freed.last_own_use, access.tick.count);
    else if (!block->recorded_streams.contains(access.tick.stream))
      freed.by_other_streams.push_back(std::move(access));
  }
}

// Null for a tensor in ordinary host memory.
inline Block* block_of(const at::Tensor& tensor) {
  return tensor.storage().data_ptr().cast_context<Block>(release);
}

inline c10::DataPtr pointer_to(Block* block) {
  return {block->memory.get(), block, release, block->device};
}

inline c10::DataPtr poisoned_memory(size_t nbytes) {
  c10::DataPtr memory = c10::GetDefaultCPUAllocator()->allocate(nbytes);
  memset(memory.get(), POISON, nbytes);
  return memory;
}

// A card's allocations of more than this hold no values. See hollow.h.
inline size_t most_filled_bytes = SIZE_MAX;

inline void unmap(void* context) {
  std::unique_ptr<std::pair<void*, size_t>> mapping(static_cast<std::pair<void*, size_t>*>(context));
  munmap(mapping->first, mapping->second);
}

inline c10::DataPtr hollow_memory(size_t nbytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* address = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  TORCH_CHECK(address != MAP_FAILED, "simcard: cannot map ", nbytes, " bytes.");
  return {address, new std::pair(address, nbytes), unmap, c10::kCPU};
}

inline bool is_hollow(const at::Tensor& tensor) {
  Block* block = block_of(tensor);
  return block && block->memory.get_deleter() == unmap;
}

inline int64_t rounded_for_card(size_t nbytes) { return (nbytes + 511) / 512 * 512; }

inline void check_room(size_t nbytes) {
  const Card& card = cards[current_card];
  int64_t limit = int64_t(card_bytes() * card.usable_fraction);
  TORCH_CHECK_WITH(OutOfMemoryError, card.bytes.current + rounded_for_card(nbytes) <= limit,
                   "CUDA out of memory. Tried to allocate ", nbytes, " bytes. GPU ",
                   int(current_card), " allows ", limit, ", of which ", card.bytes.current,
                   " are allocated.");
}

// Make host memory that of the current card, as if it had been allocated on the current stream.
inline c10::DataPtr claim_for_card(c10::DataPtr memory, size_t nbytes) {
  c10::Device device(c10::kCUDA, current_card);
  Locked locked;
  cards[current_card].has_context = true;
  if (!nbytes) return {nullptr, device};
  check_room(nbytes);
  Timeline& timeline = timeline_of(current_stream(device));
  Freed& freed = freed_on_stream[timeline.number];
  for (Access& access : std::exchange(freed.by_other_streams, {}))
    if (!timeline.follows(access.tick))
      report_race(c10::str(stream_name(timeline.number), " may reuse memory that was freed while ",
                           access.op, " on ", stream_name(access.tick.stream),
                           " still uses it. A wait or record_stream is missing."));
  auto* block = new Block{std::move(memory), rounded_for_card(nbytes), device, timeline.number};
  Tick last_use{timeline.number, freed.last_own_use};
  block->accesses.push_back({last_use, true, Extent(nbytes), "the memory's earlier owner"});
  cards[current_card].bytes.increase(block->nbytes);
  return pointer_to(block);
}

inline void record_stream(Block* block, c10::Stream stream) {
  Locked locked;
  if (block) block->recorded_streams.insert(timeline_of(stream).number);
}

// Note that a stream reads or writes a strided tensor, and report it if that races.
inline Tick access(const at::Tensor& tensor, c10::Stream stream, bool writes, std::string op) {
  Locked locked;
  Timeline& timeline = timeline_of(stream);
  Tick tick = timeline.advance();
  Block* block = tensor.numel() ? block_of(tensor) : nullptr;
  if (!block) return tick;
  Extent extent(tensor);
  auto verb = [](bool writes) { return writes ? " writes" : " reads"; };
  for (Access& earlier : block->accesses)
    if ((writes || earlier.writes) && !timeline.follows(earlier.tick) &&
        extent.overlaps(earlier.extent))
      report_race(c10::str(op, verb(writes), " on ", stream_name(tick.stream), " what ", earlier.op,
                           verb(earlier.writes), " on ", stream_name(earlier.tick.stream),
                           ", with no wait between."));
  std::erase_if(block->accesses, [&](const Access& earlier) {
    bool is_superseded = earlier.tick.stream == tick.stream && writes >= earlier.writes &&
                         earlier.extent == extent;
    return is_superseded || host_clock.has_seen(earlier.tick);
  });
  block->accesses.push_back({tick, writes, std::move(extent), std::move(op)});
  return tick;
}

struct CardAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    check_room(nbytes);  // before the host is asked for more than it has
    auto take = nbytes > most_filled_bytes ? hollow_memory : poisoned_memory;
    return claim_for_card(take(nbytes), nbytes);
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    memcpy(to, from, nbytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    record_stream(pointer.cast_context<Block>(release), stream);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex card) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = stats.active_bytes[0] = cards[card].bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex card) override {
    cards[card].bytes.reset_accumulated();
  }
  void resetPeakStats(c10::DeviceIndex card) override { cards[card].bytes.reset_peak(); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex card) override {
    return {card_bytes() - cards[card].bytes.current, card_bytes()};
  }
};

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    if (!nbytes) return {nullptr, c10::kCPU};
    auto* block = new Block{poisoned_memory(nbytes), int64_t(std::bit_ceil(nbytes)), c10::kCPU};
    Locked locked;
    pinned_addresses.insert(block->memory.get());
    pinned_bytes.increase(block->nbytes);
    return pointer_to(block);
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    memcpy(to, from, nbytes);
  }
};

inline auto& card_allocator = forever<CardAllocator>();
inline auto& pinned_allocator = forever<PinnedAllocator>();

// The same memory as a CPU tensor. An op that resizes it gets new memory.
inline at::Tensor on_host(const at::Tensor& tensor) {
  c10::DataPtr borrowed(tensor.storage().data_ptr().get(), c10::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(borrowed),
                       c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// Make a result of a CPU kernel a tensor of the current card. Its memory is taken if it is its own.
inline at::Tensor on_card(at::Tensor result, const std::string& op) {
  bool is_own = result.use_count() == 1 && result.storage().use_count() == 1 &&
                result.storage().data_ptr().get_context();
  if (!is_own) result = result.clone();
  size_t nbytes = result.storage().nbytes();
  c10::DataPtr memory = result.storage().set_data_ptr({nullptr, c10::kCPU});
  c10::Storage storage({}, nbytes, claim_for_card(std::move(memory), nbytes), &card_allocator,
                       /*resizable=*/true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CUDA), result.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes(), result.strides(),
                                                      result.storage_offset());
  access(tensor, current_stream(tensor.device()), /*writes=*/true, op);
  return tensor;
}

}  // namespace simcard
