// Copies between a card and the host, and the host's waits.
//
// The host's own reads and writes cannot be seen. So pinned memory holds poison until the host has
// waited for a copy into it, and at that wait it must be as the copy has left it.
#pragma once

#include <list>

#include "memory.h"

namespace simcard {

// A copy with `non_blocking`, to or from pinned memory, that the host has not waited for.
struct PendingCopy {
  Block* block;
  Extent extent;
  Tick tick;
  bool is_download;
  std::string bytes;  // what was copied

  char* base() const { return static_cast<char*>(block->memory.get()); }

  bool is_undisturbed() const {
    return is_download ? extent.is_filled(base(), poison()) : extent.read(base()) == bytes;
  }

  void hide() const { extent.fill(base(), poison()); }

  // Each card has a NaN of its own, so that ranks which read it too early get different checksums.
  uint16_t poison() const { return 0xFFFF - timelines[tick.stream].stream.device_index() % 15; }
};

inline auto& pending_copies = forever<std::list<PendingCopy>>();
inline int64_t host_waits;
inline bool are_waits_errors;

// An upload with `non_blocking`. It can overlap the ops that its reader queued before it waited.
struct Upload {
  int64_t address, nbytes;
  Tick tick;
  Clock follows;
  int64_t overlapping_ops = 0;
  bool is_awaited = false;
};

inline auto& uploads = forever<std::vector<Upload>>();
inline bool are_uploads_logged;

inline void note_awaited_uploads(const Timeline& reader) {
  for (Upload& upload : uploads) {
    if (upload.is_awaited || upload.tick.stream == reader.number) continue;
    if (!reader.clock.has_seen(upload.tick)) continue;
    upload.is_awaited = true;
    upload.overlapping_ops = reader.clock.at(reader.number) - upload.follows.at(reader.number);
  }
}

inline void forget_copies_of(const Block* block) {
  pending_copies.remove_if([&](const PendingCopy& copy) { return copy.block == block; });
}

inline void report_host_write() {
  report_race("the host has written to pinned memory while a copy with non_blocking was using it.");
}

inline void host_waits_for(const Clock& clock) {
  TORCH_CHECK(!are_waits_errors, "called a synchronizing CUDA operation");
  Locked locked;
  host_waits++;
  host_clock.see(clock);
  auto is_done = [](const PendingCopy& copy) { return host_clock.has_seen(copy.tick); };
  bool is_sound = true;
  for (PendingCopy& copy : pending_copies) is_sound &= copy.is_undisturbed();
  for (PendingCopy& copy : pending_copies)
    if (copy.is_download && is_done(copy)) copy.extent.write(copy.base(), copy.bytes);
  pending_copies.remove_if(is_done);
  for (PendingCopy& copy : pending_copies)  // which may overlap one that has just arrived
    if (copy.is_download) copy.hide();
  if (!is_sound) report_host_write();
}

inline void host_waits_for(c10::Stream stream) {
  Locked locked;
  host_waits_for(timeline_of(stream).clock);
}

// Run `move`, which reads or writes pinned memory as a card sees it: after the earlier downloads.
inline void copy_pinned(const at::Tensor& pinned, Tick tick, bool is_download,
                        const std::function<void()>& move) {
  Locked locked;
  PendingCopy added{block_of(pinned), Extent(pinned), tick, is_download};
  auto is_in_the_way = [&](const PendingCopy& copy) {
    return copy.block == added.block && copy.extent.overlaps(added.extent);
  };
  std::vector<PendingCopy*> downloads;
  for (PendingCopy& copy : pending_copies) {
    if (!is_in_the_way(copy)) continue;
    if (!copy.is_undisturbed()) report_host_write();
    if (copy.is_download) downloads.push_back(&copy);
  }
  for (PendingCopy* copy : downloads) copy->extent.write(copy->base(), copy->bytes);
  move();
  added.bytes = added.extent.read(added.base());
  for (PendingCopy* copy : downloads) copy->hide();
  if (is_download) {
    added.hide();
    pending_copies.remove_if(
        [&](const PendingCopy& copy) { return !copy.is_download && is_in_the_way(copy); });
  }
  if (is_download || downloads.empty()) pending_copies.push_back(std::move(added));
}

// As in torch, it runs on the source's stream, and the target's stream waits before and after.
inline void copy_between_cards(const at::Tensor& to, const at::Tensor& from) {
  c10::Stream stream = current_stream(from.device());
  {
    Locked locked;
    Clock& source = timeline_of(stream).clock;
    Clock& target = timeline_of(current_stream(to.device())).clock;
    source.see(target);
    access(from, stream, /*writes=*/false, "copy_");
    access(to, stream, /*writes=*/true, "copy_");
    time_kernel(stream, 0, bytes_of(from) + bytes_of(to));
    target.see(source);
  }
  if (!is_hollow(to)) on_host(to).copy_(on_host(from));
}

inline at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (!to.numel()) return to;
  if (to.is_cuda() && from.is_cuda()) {
    copy_between_cards(to, from);
    return to;
  }
  bool is_download = from.is_cuda();
  const at::Tensor& hosts = is_download ? to : from;
  c10::Stream stream = current_stream((is_download ? from : to).device());
  access(from, stream, /*writes=*/false, "copy_");
  Tick tick = access(to, stream, /*writes=*/true, "copy_");
  time_transfer(stream, launch_on(stream, 1), bytes_of(hosts), /*hops=*/1, is_download);
  auto move = [&] {
    if (!is_hollow(to)) on_host(to).copy_(on_host(from));
  };
  if (are_uploads_logged && non_blocking && !is_download) {
    Locked locked;
    uploads.push_back(
        {int64_t(from.data_ptr()), int64_t(from.nbytes()), tick, timeline_of(stream).clock});
  }
  bool is_pinned = block_of(hosts);
  if (non_blocking && is_pinned) {
    copy_pinned(hosts, tick, is_download, move);
    return to;
  }
  // The driver stages an upload from ordinary memory, and then returns.
  if (!non_blocking || is_download) host_waits_for(stream);
  move();
  return to;
}

}  // namespace simcard
