// What torch asks of a device type: its cards, streams and events.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>

#include "copies.h"
#include "generator.h"

namespace simcard {

// The machine's own number of each card that CUDA_VISIBLE_DEVICES shows.
inline std::vector<int64_t> visible_cards() {
  int64_t count = std::stoi(getenv("SIMCARD_CARDS"));
  std::vector<int64_t> numbers;
  if (const char* listed = getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream text(listed);
    for (int64_t number; text >> number && number >= 0 && number < count; text.ignore())
      numbers.push_back(number);
  } else {
    for (int64_t number = 0; number < count; number++) numbers.push_back(number);
  }
  return numbers;
}

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

class DeviceGuard : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return visible_cards().size(); }
  c10::Device getDevice() const override { return {c10::kCUDA, current_card}; }
  void uncheckedSetDevice(c10::Device card) const noexcept override { current_card = card.index(); }

  void setDevice(c10::Device card) const override {
    TORCH_CHECK(cards[card.index() % MOST_CARDS].has_context || card.index() < deviceCount(),
                "CUDA error: invalid device ordinal");
    current_card = card.index();
  }

  c10::Device exchangeDevice(c10::Device card) const override {
    c10::Device before = getDevice();
    setDevice(card);
    return before;
  }

  c10::Stream getStream(c10::Device card) const override { return current_stream(card); }
  c10::Stream getDefaultStream(c10::Device card) const override { return stream_on(card, 0); }

  // As in torch, each priority has a pool of streams, which are given out in turn.
  c10::Stream getStreamFromGlobalPool(c10::Device card, bool is_high_priority) const override {
    constexpr int POOL = 32;
    static std::atomic<int64_t> given[2];
    return stream_on(card, 1 + is_high_priority * POOL + given[is_high_priority]++ % POOL);
  }

  c10::Stream getNewStream(c10::Device card, int priority) const override {
    return getStreamFromGlobalPool(card, priority < 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::StreamId& current = current_stream_ids[stream.device_index()];
    return stream_on(stream.device(), std::exchange(current, stream.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    Locked locked;
    Timeline& timeline = timeline_of(stream);
    timeline.advance();
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {timeline.clock, std::chrono::steady_clock::now()};
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

  void block(void* event, const c10::Stream& stream) const override {
    Locked locked;
    if (event) timeline_of(stream).clock.see(clock_of(event));
    note_awaited_uploads(timeline_of(stream));
  }

  bool queryEvent(void* event) const override {
    Locked locked;
    return !event || host_clock.has_seen(clock_of(event));
  }

  bool queryStream(const c10::Stream& stream) const override {
    Locked locked;
    return host_clock.has_seen(timeline_of(stream).clock);
  }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits_for(clock_of(event));
  }

  void synchronizeStream(const c10::Stream& stream) const override { host_waits_for(stream); }

  void synchronizeDevice(c10::DeviceIndex card) const override {
    Locked locked;
    Clock all;
    for (const Timeline& timeline : timelines)
      if (timeline.stream.device_index() == (card < 0 ? current_card : card))
        all.see(timeline.clock);
    host_waits_for(all);
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer,
                             const c10::Stream& stream) const override {
    card_allocator.recordStream(pointer, stream);
  }

  // Unless it is modelled, this is the time that the host took to run the ops between.
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end),
                "Both events must be completed before calculating elapsed time.");
    if (is_timed()) return 1e3 * (clock_of(end).seconds - clock_of(start).seconds);
    auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

 private:
  static const Clock& clock_of(void* event) { return static_cast<Event*>(event)->clock; }
};

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return deviceCount() > 0; }
  bool hasCUDA() const override { return isAvailable(); }
  bool hasPrimaryContext(c10::DeviceIndex card) const override { return cards[card].has_context; }
  c10::DeviceIndex deviceCount() const override { return visible_cards().size(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_card; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex card) const override {
    return default_generator(card);
  }

  at::Generator getNewGenerator(c10::DeviceIndex card) const override {
    return at::make_generator<CardGenerator>(card);
  }

  bool isPinnedPtr(const void* address) const override {
    Locked locked;
    return pinned_addresses.contains(address);
  }
};

}  // namespace simcard
