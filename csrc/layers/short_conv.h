// A layer that mixes tokens by a gated short convolution.
#pragma once

#include "layers/convolution.h"
#include "layers/workspace.h"

namespace kvfork {

class ShortConvMixer final : public Mixer {
 public:
  ShortConvMixer(Weights& weights, Workspace& work, const ShortConvSpec& spec, int layer)
      : layer_(layer),
        channels_(spec.projection.outputs / 3),
        projection_(weights.linear(spec.projection, 3 * channels_, work.hidden)),
        output_(weights.linear(spec.output, work.hidden, channels_)),
        convolution_(weights, spec.convolution, channels_) {
    const LayerCache& cache = work.cache.layer(layer);
    require(cache.kind == kState && cache.state_values == convolution_.state_values(),
            "the cache was made for another model");
  }

  const Linear& output() const override { return output_; }

  void run(Workspace& work, bool last) const override {
    work.project(projection_);
    work.inner.reshape(work.rows(), channels_);
    const Batch& batch = work.batch();
    const int parts = ceil_div(channels_, kTaskChannels);
    work.threads.run(int(batch.chunks.size()) * parts, [&](int task, int) {
      const Chunk& chunk = batch.chunks[task / parts];
      const int first = task % parts * kTaskChannels;
      for (int s = chunk.first_segment; s < chunk.end_segment; s++)
        mix(work, batch.segments[s], first, std::min(kTaskChannels, channels_ - first));
    });
    if (last) work.keep_outputs(work.inner);
  }

 private:
  static constexpr int kTaskChannels = 256;

  void mix(const Workspace& work, const Segment& segment, int first, int count) const {
    const Addresses states = work.cache.addresses(layer_);
    const auto inputs = Convolution::inputs(states, work.projected, segment);
    for (int index = 0; index < segment.rows; index++) {
      const int row = segment.first_row + index;
      float* b = work.projected[row] + first;
      const float *c = b + channels_, *u = c + channels_;
      for (int i = 0; i < count; i += kLanes)
        store_up_to(b + i, load(b + i) * load(u + i), count - i);
      convolution_.apply(inputs, index, first, count, [&](int i, Vec values) {
        work.inner.set(row, first + i, values * load(c + i), count - i);
      });
    }
    convolution_.keep(inputs, states, first, count);
  }

  const int layer_, channels_;
  const Linear &projection_, &output_;
  const Convolution convolution_;
};

}  // namespace kvfork
