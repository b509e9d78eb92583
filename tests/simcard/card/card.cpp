// Claim the device type "cuda" in a CPU build of torch. This library is loaded before torch is
// imported, since torch looks for CUDA's hooks only once.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <bit>
#include <iostream>
#include <random>
#include <set>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "device.h"
#include "ops.h"
#include "work.h"

namespace simcard {

REGISTER_ALLOCATOR(c10::kCUDA, &card_allocator)
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

// DDP's logger asks for this.
struct NoTimer : c10d::Timer {
  explicit NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return 0; }
};

// Give a card each op that has a kernel of its own for `cpu_key`. The fallback would not be
// enough: an op that also has a composite kernel would run that, and look for CUDA's stubs.
template <c10::BoxedKernel::BoxedKernelFunction* kernel>
void take_remaining_ops(torch::Library& aten, c10::DispatchKey cpu_key, c10::DispatchKey key) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    c10::OperatorHandle op = *dispatcher.findOp(name);
    if (name.getNamespace() == "aten" && op.hasKernelForDispatchKey(cpu_key) &&
        !op.hasKernelForDispatchKey(key))
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<kernel>());
  }
}

TORCH_LIBRARY_IMPL(_, CUDA, all) {
  all.fallback(torch::CppFunction::makeFromBoxedFunction<&run_dense>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, aten) {
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("copy_", copy);
  aten.impl("native_dropout", dropout);
  aten.impl("record_stream", [](at::Tensor& tensor, c10::Stream stream) {
    record_stream(block_of(tensor), stream);
  });
  // These are composite, but choose among kernels by the device.
  for (const char* name : {"convolution", "convolution_backward"})
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_dense>());
  take_remaining_ops<&run_dense>(aten, c10::DispatchKey::CPU, c10::DispatchKey::CUDA);
}

TORCH_LIBRARY_IMPL(aten, SparseCUDA, aten) {
  take_remaining_ops<&run_sparse>(aten, c10::DispatchKey::SparseCPU, c10::DispatchKey::SparseCUDA);
}

// What the Python half calls, as `torch.ops.simcard`.
TORCH_LIBRARY(simcard, ops) {
  ops.def("on_host", on_host);
  ops.def("access", [](const at::Tensor& tensor, bool writes, std::string op) {
    access(tensor, current_stream(tensor.device()), writes, std::move(op));
  });
  ops.def("resize_storage", [](const at::Tensor& bytes, int64_t nbytes) {
    c10::DeviceGuard guard(bytes.device());
    c10::DataPtr memory = card_allocator.allocate(nbytes);
    memcpy(memory.get(), bytes.data_ptr(), std::min(nbytes, bytes.numel()));
    bytes.storage().set_data_ptr_noswap(std::move(memory));
    bytes.storage().set_nbytes(nbytes);
  });
  ops.def("visible_cards", visible_cards);
  ops.def("has_context", [](int64_t card) { return cards[card].has_context; });
  ops.def("default_generator", [](int64_t card) { return default_generator(card); });
  ops.def("limit_memory", [](int64_t card, double part) { cards[card].usable_fraction = part; });
  ops.def("pinned_bytes", [] { return std::tuple(pinned_bytes.current, pinned_bytes.peak); });
  ops.def("reset_pinned_peak", [] { pinned_bytes.reset_peak(); });
  ops.def("memory_limit", [](int64_t card) { return cards[card].usable_fraction; });
  ops.def("log_uploads", [](bool is_on) {
    Locked locked;
    are_uploads_logged = is_on;
    std::vector<int64_t> numbers;
    for (const Upload& upload : std::exchange(uploads, {}))
      numbers.insert(numbers.end(), {upload.address, upload.nbytes, upload.overlapping_ops});
    return numbers;
  });
  ops.def("set_rates", [](double flops, double memory, double link, double latency, double launch) {
    rates = {flops, memory, link, latency, launch};
  });
  ops.def("host_seconds", [] { return host_clock.seconds; });
  ops.def("launch", [](c10::Device card, int64_t launches) {
    return launch_on(current_stream(card), launches);
  });
  ops.def("time_kernel", [](c10::Device card, double bytes, int64_t launches) {
    time_kernel(current_stream(card), 0, bytes, launches);
  });
  ops.def("time_transfer", [](c10::Device card, double start, double bytes, int64_t hops) {
    time_transfer(current_stream(card), start, bytes, hops, /*is_download=*/false);
  });
  ops.def("fill_at_most", [](int64_t nbytes) { most_filled_bytes = nbytes; });
  ops.def("is_hollow", is_hollow);
  ops.def("host_waits", [] { return host_waits; });
  ops.def("forbid_host_waits", [](bool is_forbidden) { are_waits_errors = is_forbidden; });
  ops.def("reduce_op_number", [](c10::intrusive_ptr<c10d::ReduceOp> op) -> int64_t {
    return op->op_;
  });
  ops.def("sum_op", [] { return c10::make_intrusive<c10d::ReduceOp>(c10d::ReduceOp::SUM); });
  ops.def("work", [](std::vector<at::Tensor> used, std::vector<at::Tensor> outputs,
                     c10::Device card) -> c10::intrusive_ptr<c10d::Work> {
    return c10::make_intrusive<StreamWork>(std::move(used), std::move(outputs), card);
  });
}

}  // namespace simcard

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, simcard::NoTimer)
}

namespace at {
using CUDAHooks = simcard::Hooks;
REGISTER_CUDA_HOOKS(CUDAHooks);
}
