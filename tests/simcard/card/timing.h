// A model of how long a card would take. It is off until it is given rates.
//
// A launch costs the host a fixed time. A kernel costs its FLOPs or its bytes, whichever take
// longer, and a card runs one at a time. A transfer costs its bytes and a latency, and each
// direction of the link carries one at a time. Of two that compete, the one issued first wins.
#pragma once

#include "clocks.h"

namespace simcard {

struct Rates {
  double flops = 0, memory_bytes = 0, link_bytes = 0;  // each a second
  double latency = 0, launch = 0;                      // in seconds
};

inline Rates rates;
inline bool is_timed() { return rates.flops > 0; }

// Something that serves one job at a time. Jobs are not issued in the order of their times.
class Resource {
 public:
  // Take the first free `seconds` from `start` on, and give the time at which they end.
  double occupy(double start, double seconds) {
    while (!busy_.empty() && busy_.begin()->second <= host_clock.seconds)
      busy_.erase(busy_.begin());
    auto next = busy_.upper_bound(start);
    if (next != busy_.begin() && std::prev(next)->second >= start) next--;
    double first = start, end = start + seconds;
    for (; next != busy_.end() && next->first <= end; next = busy_.erase(next)) {
      end += next->second - std::max(next->first, start);
      first = std::min(first, next->first);
    }
    return busy_[first] = end;
  }

 private:
  std::map<double, double> busy_;  // from start to end, and no two touch
};

struct CardResources {
  Resource cores, to_card, to_host;
};
inline auto& resources = forever<std::array<CardResources, MOST_CARDS>>();

// Let the host make some launches, and give the time at which the stream can begin their work.
inline double launch_on(c10::Stream stream, int64_t launches) {
  Locked locked;
  host_clock.seconds += launches * rates.launch;
  return std::max(timeline_of(stream).clock.seconds, host_clock.seconds);
}

inline void time_kernel(c10::Stream stream, double flops, double bytes, int64_t launches = 1) {
  if (!is_timed()) return;
  Locked locked;
  double seconds = std::max(flops / rates.flops, bytes / rates.memory_bytes);
  Resource& cores = resources[stream.device_index()].cores;
  timeline_of(stream).clock.seconds = cores.occupy(launch_on(stream, launches), seconds);
}

inline void time_transfer(c10::Stream stream, double start, double bytes, int64_t hops,
                          bool is_download) {
  if (!is_timed()) return;
  Locked locked;
  CardResources& card = resources[stream.device_index()];
  double end = (is_download ? card.to_host : card.to_card).occupy(start, bytes / rates.link_bytes);
  timeline_of(stream).clock.seconds = end + hops * rates.latency;
}

// What a kernel moves of a tensor. One that is expanded has fewer bytes than elements.
inline double bytes_of(const at::Tensor& tensor) {
  return tensor.is_sparse() ? 0 : std::min(tensor.nbytes(), tensor.storage().nbytes());
}

// Only products count, since any other op is bound by memory.
inline double flops_of(const std::string& op, c10::ArrayRef<c10::IValue> arguments) {
  auto tensor = [&](size_t index) -> const at::Tensor& { return arguments[index].toTensor(); };
  if (op == "aten::mm" || op == "aten::bmm") return 2.0 * tensor(0).numel() * tensor(1).size(-1);
  if (op == "aten::addmm" || op == "aten::baddbmm")
    return 2.0 * tensor(1).numel() * tensor(2).size(-1);
  if (op.starts_with("aten::_scaled_dot_product_flash_attention")) {
    size_t query = op.ends_with("backward");
    bool is_causal = arguments.size() > (query ? 7 : 4) && arguments[query ? 7 : 4].toBool();
    return (query ? 10.0 : 4.0) * tensor(query).numel() * tensor(query + 1).size(-2) /
           (1 + is_causal);
  }
  return 0;
}

}  // namespace simcard
