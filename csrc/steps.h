// Sizes and channel ranges derived from a Step.
#pragma once

#include "sizes.h"

namespace {

constexpr Index kMaskBits = 32;

Range get_hidden_range(const Step& step) {
  return {step.hidden_is_last ? step.H - step.hidden_channels : 0, step.hidden_channels};
}
Range get_pooled_range(const Step& step) {
  return {step.hidden_is_last ? 0 : step.H - step.pooled_channels, step.pooled_channels};
}
Index count_mask_words(const Step& step) { return step.relu ? ceil_div(step.pooled_channels, kMaskBits) : 0; }

// The extent of j in the step's weights. A kFoldedTail has an extra field of ones.
Index count_fields(const Step& step, Index m) { return m + (step.kind == kFoldedTail); }

// The number of GEMM rows that one sample contributes to the step.
Index count_rows_per_sample(const Step& step, Index D) { return step.kind == kPoolFirst ? 1 : D; }

}  // namespace
