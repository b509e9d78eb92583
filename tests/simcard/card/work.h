// What a collective on a card gives back.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "memory.h"

namespace simcard {

// It stands for all that the current stream has queued. As with NCCL's, `wait` orders the stream
// that is current then and does not block, and until then the tensors are kept from being reused.
class StreamWork : public c10d::Work {
 public:
  StreamWork(std::vector<at::Tensor> used, std::vector<at::Tensor> outputs, c10::Device card)
      : used_(std::move(used)), stream_(current_stream(card)) {
    end_.record(stream_);
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                       std::vector{stream_.device()});
    future_->markCompleted(std::move(outputs));
  }

  // If nobody has waited, NCCL's watchdog keeps the tensors until the transfer is over.
  ~StreamWork() override {
    for (const at::Tensor& tensor : used_)
      record_stream(block_of(tensor.is_sparse() ? tensor._values() : tensor), stream_);
  }

  bool wait(std::chrono::milliseconds timeout) override {
    end_.block(current_stream(stream_.device()));
    if (timeout != kNoTimeout) end_.synchronize();
    used_.clear();
    return true;
  }

  // Its bytes have moved, so a loop that polls may end. The host then knows of that.
  bool isCompleted() override {
    end_.synchronize();
    return true;
  }

  std::vector<at::Tensor> result() override { return future_->value().toTensorVector(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  std::vector<at::Tensor> used_;
  c10::Stream stream_;
  c10::Event end_{c10::kCUDA};
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace simcard
