// Chooses a token's experts from its router's logits. `Router` in layers/feed_forward.py specifies it.
//
// Of experts with equal scores, the first is chosen. Whatever the logits are, NaN included, every
// choice is an expert that exists.
#pragma once

#include <algorithm>
#include <cmath>

#include "abi.h"

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

inline void logits_to_scores(Scoring scoring, float* logits, int count) {
  if (scoring == Scoring::SOFTMAX) {
    const float largest = *std::max_element(logits, logits + count);
    float sum = 0;
    for (int e = 0; e < count; e++) sum += logits[e] = std::exp(logits[e] - largest);
    for (int e = 0; e < count; e++) logits[e] /= sum;
    return;
  }
  for (int e = 0; e < count; e++) {
    const float x = logits[e];
    logits[e] = scoring == Scoring::SIGMOID ? sigmoid(x) : std::sqrt(x > 20 ? x : std::log1p(std::exp(x)));
  }
}

// Takes the experts of all but the best groups out of the running. A group is judged by its two best experts.
inline void drop_groups(const Router& router, float* choice_scores, float* group_scores) {
  const int size = router.experts / router.groups;
  for (int g = 0; g < router.groups; g++) {
    float best = -INFINITY, second = -INFINITY;
    for (int e = g * size; e < (g + 1) * size; e++) {
      second = std::max(second, std::min(best, choice_scores[e]));
      best = std::max(best, choice_scores[e]);
    }
    group_scores[g] = best + second;
  }
  for (int dropped = router.top_groups; dropped < router.groups; dropped++) {
    float* worst = std::min_element(group_scores, group_scores + router.groups);
    std::fill_n(choice_scores + (worst - group_scores) * size, size, -INFINITY);
    *worst = INFINITY;
  }
}

// `logits` is overwritten, and `scratch` has room for one float for each expert and each group.
inline void route(const Router& router, float* logits, float* scratch, int32_t* topk_ids, float* topk_weights) {
  logits_to_scores(router.scoring, logits, router.experts);
  float* choice_scores = scratch;
  for (int e = 0; e < router.experts; e++)
    choice_scores[e] = logits[e] + (router.selection_bias ? router.selection_bias[e] : 0);
  if (router.top_groups < router.groups) drop_groups(router, choice_scores, scratch + router.experts);
  float sum = 1e-20f;
  for (int k = 0; k < router.top_k; k++) {
    topk_ids[k] = std::max_element(choice_scores, choice_scores + router.experts) - choice_scores;
    choice_scores[topk_ids[k]] = -INFINITY;
    sum += topk_weights[k] = logits[topk_ids[k]];
  }
  for (int k = 0; k < router.top_k; k++) topk_weights[k] *= router.renormalize ? router.scale / sum : router.scale;
  if (router.expert_scales)
    for (int k = 0; k < router.top_k; k++) topk_weights[k] *= router.expert_scales[topk_ids[k]];
}
