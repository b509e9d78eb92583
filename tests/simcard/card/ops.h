// Run any op for a card: check its devices, note its accesses, and call the CPU's kernel.
#pragma once

#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "copies.h"
#include "generator.h"
#include "hollow.h"

namespace simcard {

using Names = std::set<std::string>;

// The CPU's kernels of these work on any device: they only arrange tensors, or call other ops.
inline const auto& DEVICE_AGNOSTIC = forever<Names>(Names{
    "aten::set_", "aten::resize_", "aten::is_set_to"});
inline const auto& DEVICE_AGNOSTIC_SPARSE = forever<Names>(Names{
    "aten::_sparse_coo_tensor_with_dims", "aten::_sparse_coo_tensor_with_dims_and_tensors",
    "aten::sparse_dim", "aten::dense_dim", "aten::_dimI", "aten::_dimV", "aten::_nnz",
    "aten::is_coalesced", "aten::_coalesced_", "aten::empty", "aten::empty_like", "aten::clone",
    "aten::copy_", "aten::copy_sparse_to_sparse_", "aten::sparse_resize_", "aten::zero_",
    "aten::sparse_resize_and_clear_", "aten::resize_as_sparse_"});

// These do not read the tensor that they edit.
inline const auto& OVERWRITING = forever<Names>(Names{
    "aten::fill_", "aten::zero_", "aten::_foreach_zero_", "aten::_foreach_copy_"});

// A card adds up half products in fp32. A CPU's half kernels are also many times slower.
inline const auto& COMPUTED_IN_FP32 = forever<Names>(Names{
    "aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::convolution",
    "aten::convolution_backward", "aten::_softmax", "aten::_log_softmax",
    "aten::_softmax_backward_data", "aten::_log_softmax_backward_data"});

inline at::Tensor sparse_like(const at::Tensor& like, at::Tensor indices, at::Tensor values) {
  return at::_sparse_coo_tensor_with_dims_and_tensors(
      like.sparse_dim(), like.dense_dim(), like.sizes(), indices, values,
      values.options().layout(at::kSparse), like.is_coalesced());
}

// One call of one op, whose arguments lie at the top of the dispatcher's stack.
class HostCall {
 public:
  HostCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), schema_(op.schema()), stack_(stack), first_(stack.size() - count()) {}

  void run() {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    c10::DeviceGuard guard(card_ = find_card());
    card_ = guard.current_device();
    // A card learns the size of such a result only by computing it.
    host_waits_ = op_.hasTag(at::Tag::data_dependent_output) ||
                  (op_.hasTag(at::Tag::dynamic_output_shape) && name() != "aten::index" &&
                   !is_given("output_size"));
    torch::jit::Stack given(stack_.begin() + first_, stack_.end());
    for (size_t i = 0; i < count(); i++) move_to_host(schema_.arguments()[i], stack_[first_ + i]);
    if (takes_hollow_ && !host_waits_) {
      stack_.resize(first_);
      for (c10::IValue& result : hollow_results(op_, given, card_)) stack_.push_back(result);
    } else {
      run_on_host();
    }
    if (is_timed()) time(given);
    if (host_waits_) host_waits_for(current_stream(card_));
  }

 private:
  void run_on_host() {
    if (written_.empty() && COMPUTED_IN_FP32.contains(name())) widen();
    op_.callBoxed(stack_);
    for (auto& [tensor, alias] : written_) take_back(tensor, alias);
    for (size_t i = first_; i < stack_.size(); i++)
      replace_tensors(stack_[i], [&](at::Tensor result) { return to_card(std::move(result)); });
  }

  // Each argument is read, and each result or edited argument is written.
  void time(torch::jit::Stack given) {
    double bytes = 0, flops = flops_of(name(), given);
    auto add = [&](at::Tensor tensor) { return bytes += bytes_of(tensor), tensor; };
    for (size_t i = 0; i < count(); i++) {
      bool is_read = !schema_.arguments()[i].is_out() && !(i == 0 && OVERWRITING.contains(name()));
      if (is_read) replace_tensors(given[i], add);
    }
    for (auto& [tensor, alias] : written_) add(tensor);
    for (size_t i = first_; i < stack_.size() && written_.empty(); i++)
      replace_tensors(stack_[i], add);
    time_kernel(current_stream(card_), flops, bytes);
  }

  size_t count() const { return schema_.arguments().size(); }
  const std::string& name() const { return schema_.name(); }

  c10::IValue* argument(const char* name) {
    std::optional<int> index = schema_.argumentIndexWithName(name);
    return index ? &stack_[first_ + *index] : nullptr;
  }

  bool is_given(const char* name) { return argument(name) && !argument(name)->isNone(); }

  c10::Device find_card() {
    std::optional<c10::Device> found;
    for (size_t i = first_; i < stack_.size() && !found; i++) {
      if (stack_[i].isDevice()) found = stack_[i].toDevice();
      replace_tensors(stack_[i], [&](at::Tensor tensor) {
        if (tensor.is_cuda() && !found) found = tensor.device();
        return tensor;
      });
    }
    return found.value_or(c10::kCUDA);
  }

  void move_to_host(const c10::Argument& declared, c10::IValue& value) {
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    if (declared.name() == "generator") value = generator_for_op(value.toOptional<at::Generator>());
    bool writes = declared.alias_info() && declared.alias_info()->isWrite();
    bool is_index = value.isOptionalTensorList();
    replace_tensors(value, [&](at::Tensor tensor) {
      // An index is uploaded first, and a mask is turned into indices.
      host_waits_ |= is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool);
      if (tensor.is_cpu() && (is_index || (!tensor.dim() && !writes))) return tensor;
      TORCH_CHECK(tensor.device() == card_, "Expected all tensors to be on the same device, but ",
                  name(), " got ", card_, " and ", tensor.device());
      at::Tensor alias = alias_of(tensor, writes);
      if (writes) written_.emplace_back(tensor, alias);
      return alias;
    });
  }

  at::Tensor alias_of(const at::Tensor& tensor, bool writes) {
    if (tensor.is_sparse()) {
      host_waits_ |= name() == "aten::_coalesce";
      return sparse_like(tensor, alias_of(tensor._indices(), writes),
                         alias_of(tensor._values(), writes));
    }
    access(tensor, current_stream(card_), writes, name());
    takes_hollow_ |= is_hollow(tensor);
    return on_host(tensor);
  }

  void widen() {
    const at::Tensor& first = stack_[first_].toTensor();
    at::ScalarType given = first.scalar_type();
    if (at::isReducedFloatingType(given)) result_dtype_ = given;
    // Only CUDA's softmax changes the dtype by itself.
    if (c10::IValue* flag = argument("half_to_float"); flag && flag->toBool()) {
      *flag = false;
      result_dtype_ = at::kFloat;
    }
    if (c10::IValue* dtype = argument("input_dtype"); dtype && dtype->toScalarType() == at::kHalf)
      result_dtype_ = at::kHalf;
    if (!result_dtype_) return;
    if (c10::IValue* dtype = argument("input_dtype")) *dtype = at::kFloat;
    for (size_t i = first_; i < stack_.size(); i++)
      replace_tensors(stack_[i], [&](at::Tensor tensor) {
        TORCH_CHECK(tensor.scalar_type() == given, name(), ": the tensors must have the same dtype",
                    ", but got ", given, " and ", tensor.scalar_type());
        return tensor.to(at::kFloat);
      });
  }

  // The kernel has written in place, unless it had to resize its output.
  void take_back(const at::Tensor& tensor, const at::Tensor& alias) {
    if (tensor.is_sparse()) {
      at::Tensor result = to_card(alias.clone());
      auto* impl = static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
      impl->raw_resize_(result.sparse_dim(), result.dense_dim(), result.sizes());
      impl->set_indices_and_values_unsafe(result._indices(), result._values());
      impl->set_coalesced(result.is_coalesced());
    } else if (alias.sizes() != tensor.sizes() || alias.data_ptr() != tensor.data_ptr()) {
      alias_of(tensor.resize_(alias.sizes()), /*writes=*/true).copy_(alias);
    }
  }

  at::Tensor to_card(at::Tensor result) {
    for (auto& [tensor, alias] : written_)
      if (alias.is_same(result)) return tensor;
    if (result.is_sparse())
      return sparse_like(result, to_card(result._indices()), to_card(result._values()));
    if (result_dtype_) result = result.to(*result_dtype_);
    return on_card(std::move(result), name());
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  torch::jit::Stack& stack_;
  size_t first_;
  c10::Device card_ = c10::kCUDA;
  bool host_waits_ = false, takes_hollow_ = false;
  std::optional<at::ScalarType> result_dtype_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;  // each with its alias on the host
};

inline bool gives_view(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* result =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return result && !result->isWrite();
}

inline void run_dense(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (gives_view(op.schema()) || DEVICE_AGNOSTIC.contains(op.schema().name())) {
    const c10::IValue& self = (*stack)[stack->size() - op.schema().arguments().size()];
    c10::DeviceGuard guard(self.toTensor().device());  // for one that allocates
    op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
  } else {
    HostCall(op, *stack).run();
  }
}

inline void run_sparse(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (gives_view(op.schema()) || DEVICE_AGNOSTIC_SPARSE.contains(op.schema().name()))
    op.callBoxedForDispatchKey(c10::DispatchKey::SparseCPU, *stack);
  else
    HostCall(op, *stack).run();
}

inline at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout>, std::optional<c10::Device> device,
                        std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(sizes, &card_allocator,
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                                std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                std::optional<c10::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(sizes, strides, &card_allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

// The CPU's kernel takes no generator, and so would draw from the host's.
inline std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double p,
                                                  std::optional<bool> is_training) {
  double kept = is_training.value_or(true) ? 1 - p : 1;
  at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept);
  return {input.mul(mask).mul_(kept ? 1 / kept : 0), mask};
}

}  // namespace simcard
