// A card's generator. As with CUDA's, its state is a seed and an offset, in 16 bytes.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "clocks.h"

namespace simcard {

class CardGenerator : public c10::GeneratorImpl {
 public:
  explicit CardGenerator(c10::DeviceIndex card)
      : GeneratorImpl(c10::Device(c10::kCUDA, card), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  // Give the CPU generator from which one op draws, and move the offset past that op.
  at::Generator next_op() {
    std::lock_guard guard(mutex_);
    offset_ += 4;
    std::seed_seq mixed{seed_, seed_ >> 32, offset_, offset_ >> 32};
    return at::detail::createCPUGenerator(std::mt19937(mixed)());
  }

  void set_current_seed(uint64_t seed) override {
    seed_ = seed;
    offset_ = 0;
  }
  uint64_t current_seed() const override { return seed_; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return seed_;
  }
  void set_offset(uint64_t offset) override { offset_ = offset; }
  uint64_t get_offset() const override { return offset_; }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    uint64_t words[] = {seed_, offset_};
    at::Tensor state = at::detail::empty_cpu({sizeof words}, at::kByte);
    memcpy(state.data_ptr(), words, sizeof words);
    return state.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& state) override {
    uint64_t words[2];
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof words, "RNG state is wrong size");
    memcpy(words, state.data(), sizeof words);
    seed_ = words[0];
    offset_ = words[1];
  }

 private:
  CardGenerator* clone_impl() const override {
    auto* clone = new CardGenerator(device_.index());
    clone->seed_ = seed_;
    clone->offset_ = offset_;
    return clone;
  }

  uint64_t seed_ = c10::default_rng_seed_val, offset_ = 0;
};

inline const at::Generator& default_generator(c10::DeviceIndex card) {
  static auto& generators = forever<std::map<c10::DeviceIndex, at::Generator>>();
  Locked locked;
  card = card < 0 ? current_card : card;
  if (!generators.contains(card)) {
    generators[card] = at::make_generator<CardGenerator>(card);
    generators[card].seed();
  }
  return generators[card];
}

inline at::Generator generator_for_op(const std::optional<at::Generator>& given) {
  at::Generator generator = given && given->defined() ? *given : default_generator(current_card);
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found '", generator.device().type(),
              "'");
  return generator.get<CardGenerator>()->next_op();
}

}  // namespace simcard
