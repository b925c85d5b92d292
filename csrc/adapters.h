// The LoRAs of a model, by slot.
#pragma once

#include <map>

#include "matmul/lora_linear.h"
#include "spec.h"

namespace kvfork {

class Adapters {
 public:
  // bfloat16 has the range for a young adapter, but its products may want operands of their own.
  Adapters(Format dtype, Format operands)
      : rows(operands == Format::kBFloat16 ||
                     (dtype != Format::kFloat32 && sizeof(BFloat16::Operand) == sizeof(float))
                 ? Format::kBFloat16
                 : Format::kFloat32) {}

  AdaptedRows rows;

  // The layer has this matrix among its own.
  void offer(WeightId id, int outputs, Placement place, LoraLinear& layer) {
    targets_.emplace(id, Target{&layer, outputs, place});
  }

  // It replaces all that the slot had, or else changes nothing.
  void set(Threads& threads, int slot, const std::vector<std::pair<WeightId, LoraFactors>>& adapter) {
    require(slot >= 0 && slot < kAdapterSlots, "no adapter has this slot");
    std::map<LoraLinear*, std::vector<LoraFactors>> by_layer;
    for (auto [id, factors] : adapter) {
      const auto found = targets_.find(id);
      require(found != targets_.end(), "this matrix takes no adapter");
      const auto [layer, outputs, place] = found->second;
      require(factors.rank > 0 && factors.inputs == layer->inputs && factors.outputs == outputs,
              "an adapter does not fit its matrix");
      factors.place = place;
      by_layer[layer].push_back(factors);
    }
    const std::vector layers(by_layer.begin(), by_layer.end());
    Slot loaded;
    loaded.parts.resize(layers.size());
    threads.run(int(layers.size()),
                [&](int i, int) { loaded.parts[i] = layers[i].first->make(layers[i].second); });
    std::vector<size_t> starts{0};
    for (const auto& part : loaded.parts) starts.push_back(starts.back() + part->bytes());
    loaded.memory = Buffer<char>(starts.back(), true);
    threads.run(int(layers.size()), [&](int i, int) {
      loaded.parts[i]->pack(layers[i].second, loaded.memory.data() + starts[i]);
    });
    for (const auto& [id, target] : targets_) target.layer->set(slot, nullptr);
    for (size_t i = 0; i < layers.size(); i++) layers[i].first->set(slot, loaded.parts[i].get());
    slots_[slot] = std::move(loaded);
  }

 private:
  struct Target {
    LoraLinear* layer;
    int outputs;
    Placement place;
  };

  struct Slot {
    std::vector<std::unique_ptr<LowRank>> parts;
    Buffer<char> memory;
  };

  std::map<WeightId, Target> targets_;
  std::array<Slot, kAdapterSlots> slots_;
};

}  // namespace kvfork
