// What is known to have happened, on each stream and on the host.
//
// Every op runs at once. A stream counts its ops in ticks, and keeps a vector clock: the latest
// tick of each other stream that it has waited for. The host has such a clock too. A card is taken
// to be as far behind as it may be, so it has finished only what the host has waited for.
// A clock also carries a modelled time, which timing.h moves on.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>

namespace simcard {

// Threads may outlive static objects, so no state of the simulator is ever destroyed.
template <typename T, typename... Args>
T& forever(Args&&... args) {
  return *new T(std::forward<Args>(args)...);
}

// Guards all state of the simulator for as long as it lives. No kernel runs under it.
class Locked {
 public:
  Locked() { mutex->lock(); }
  ~Locked() { mutex->unlock(); }

 private:
  static inline auto* mutex = new std::recursive_mutex;
  // A loader's worker may be forked while another thread holds the lock.
  static inline int at_fork = pthread_atfork(
      [] { mutex->lock(); }, [] { mutex->unlock(); }, [] { mutex = new std::recursive_mutex; });
};

// One op of one stream. Streams are numbered in the order of their first use.
struct Tick {
  size_t stream;
  int64_t count;
};

class Clock {
 public:
  double seconds = 0;

  bool has_seen(Tick tick) const { return at(tick.stream) >= tick.count; }

  bool has_seen(const Clock& other) const {
    for (size_t stream = 0; stream < other.counts_.size(); stream++)
      if (at(stream) < other.counts_[stream]) return false;
    return true;
  }

  int64_t at(size_t stream) const { return stream < counts_.size() ? counts_[stream] : 0; }

  void see(Tick tick) {
    counts_.resize(std::max(counts_.size(), tick.stream + 1));
    counts_[tick.stream] = std::max(counts_[tick.stream], tick.count);
  }

  void see(const Clock& other) {
    seconds = std::max(seconds, other.seconds);
    for (size_t stream = 0; stream < other.counts_.size(); stream++)
      see({stream, other.counts_[stream]});
  }

 private:
  std::vector<int64_t> counts_;
};

inline Clock host_clock;

struct Timeline {
  c10::Stream stream;
  size_t number;
  Clock clock;

  Tick advance() {
    Tick next{number, clock.at(number) + 1};
    clock.see(next);
    clock.seconds = std::max(clock.seconds, host_clock.seconds);
    return next;
  }

  // Whether an op that is queued now runs after that one.
  bool follows(Tick tick) const { return clock.has_seen(tick) || host_clock.has_seen(tick); }
};

inline auto& timelines = forever<std::deque<Timeline>>();

inline Timeline& timeline_of(c10::Stream stream) {
  static auto& numbers = forever<std::unordered_map<c10::Stream, size_t>>();
  auto [found, is_new] = numbers.try_emplace(stream, timelines.size());
  if (is_new) timelines.push_back({stream, found->second});
  return timelines[found->second];
}

inline std::string stream_name(size_t number) {
  c10::Stream stream = timelines[number].stream;
  return c10::str("stream ", stream.id(), " of ", stream.device());
}

constexpr int MOST_CARDS = 16;
inline thread_local c10::DeviceIndex current_card;
inline thread_local c10::StreamId current_stream_ids[MOST_CARDS];

inline c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  c10::Device card(c10::kCUDA, device.has_index() ? device.index() : current_card);
  return c10::Stream(c10::Stream::UNSAFE, card, id);
}

inline c10::Stream current_stream(c10::Device device) {
  return stream_on(device, current_stream_ids[device.has_index() ? device.index() : current_card]);
}

// Raise, or with SIMCARD_RACES=warn print each different race once.
inline void report_race(const std::string& text) {
  const char* mode = getenv("SIMCARD_RACES");
  TORCH_CHECK(mode && std::string(mode) == "warn", "simcard: race: ", text);
  static auto& reported = forever<std::set<std::string>>();
  if (reported.insert(text).second) std::cerr << "simcard: race: " + text + "\n";
}

}  // namespace simcard
