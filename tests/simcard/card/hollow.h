// Large tensors without values, so that a model of a real size can be timed on a small machine.
//
// Their memory is mapped and never written. An op that takes one does not run: its results get
// their shapes from the meta device, and are zero.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace simcard {

inline std::string described(const c10::IValue& value) {
  if (value.isList()) {
    std::string text = "[";
    for (const c10::IValue& item : value.toListRef()) text += described(item);
    return text + "]";
  }
  if (!value.isTensor()) return c10::str(value.isGenerator() ? c10::IValue() : value, ",");
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined()) return "none,";
  return c10::str(tensor.sizes(), tensor.strides(), tensor.scalar_type(), ",");
}

// Apply `change` to each tensor in an argument or a result.
inline void replace_tensors(c10::IValue& value,
                            const std::function<at::Tensor(at::Tensor)>& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = change(std::move(value).toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      c10::IValue item = list.get(i);
      replace_tensors(item, change);
      list.set(i, std::move(item));
    }
    value = std::move(list);
  }
}

// An op's results on the meta device. They are kept, since many of its kernels are in Python.
inline torch::jit::Stack meta_results(const c10::OperatorHandle& op, torch::jit::Stack arguments) {
  static auto& known = forever<std::map<std::string, torch::jit::Stack>>();
  std::string key = c10::toString(op.operator_name());
  for (const c10::IValue& value : arguments) key += described(value);
  if (Locked locked; known.contains(key)) return known[key];
  for (c10::IValue& value : arguments) {
    if (value.isDevice()) value = c10::Device(c10::kMeta);
    if (value.isGenerator()) value = c10::IValue();
    replace_tensors(value, [](at::Tensor tensor) {
      if (tensor.is_cpu()) return tensor;
      return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta));
    });
  }
  op.callBoxed(arguments);
  Locked locked;
  return known[key] = arguments;
}

// Give an op's results without running it. One that is an argument is returned as that.
inline torch::jit::Stack hollow_results(const c10::OperatorHandle& op,
                                        const torch::jit::Stack& arguments, c10::Device card) {
  const c10::FunctionSchema& schema = op.schema();
  torch::jit::Stack results;
  for (const c10::Argument& result : schema.returns())
    for (size_t i = 0; result.alias_info() && i < arguments.size(); i++)
      if (auto* alias = schema.arguments()[i].alias_info(); alias && *alias == *result.alias_info())
        results.push_back(arguments[i]);
  if (results.size() == schema.returns().size()) return results;
  results = meta_results(op, arguments);
  for (c10::IValue& value : results)
    replace_tensors(value, [&](at::Tensor like) {
      at::Tensor made = at::empty_strided(like.sizes(), like.strides(), like.options().device(card));
      if (!is_hollow(made)) on_host(made).zero_();
      access(made, current_stream(card), /*writes=*/true, schema.name());
      return made;
    });
  return results;
}

}  // namespace simcard
