#pragma once

#include "ops/adapters.h"
#include "ops/attention.h"
#include "ops/depthwise.h"
#include "ops/full_attention.h"
#include "ops/gated_delta.h"
#include "ops/gelu.h"
#include "ops/latent_attention.h"
#include "ops/lightning.h"
#include "ops/linear.h"
#include "ops/moe.h"
#include "ops/rounding.h"
#include "ops/sampling.h"
#include "ops/texts.h"

namespace firstlight {
namespace {

inline void run(Context& context, const Call& call, int64_t rows) {
  const void* args = call.args;
  switch (call.op) {
    case kPack: return pack(context, *static_cast<const Pack*>(args), rows);
    case kPackCodes: {
      const auto& op = *static_cast<const PackCodes*>(args);
      return (op.matrix.integer ? pack_integers : pack_codes)(context, op, rows);
    }
    case kEmbed: {
      const auto& op = *static_cast<const Embed*>(args);
      return (op.matrix.integer ? embed_integers : embed)(context, op, rows);
    }
    case kLinear: return linear(context, *static_cast<const Linear*>(args), rows);
    case kSiluMultiply: return silu_multiply(context, *static_cast<const SiluMultiply*>(args), rows);
    case kRmsNorm: return rms_norm(context, *static_cast<const RmsNorm*>(args), rows);
    case kRotation: return rotation(context, *static_cast<const Rotation*>(args), rows);
    case kAttend: return attend(context, *static_cast<const Attend*>(args), rows);
    case kLatentAttend: return latent_attend(context, *static_cast<const LatentAttend*>(args), rows);
    case kGatedDelta: return gated_delta(context, *static_cast<const GatedDelta*>(args), rows);
    case kLightning: return lightning(context, *static_cast<const Lightning*>(args), rows);
    case kRoute: return route(context, *static_cast<const Route*>(args), rows);
    case kExperts: return experts(context, *static_cast<const Experts*>(args), rows);
    case kSample: return sample(context, *static_cast<const Sample*>(args), rows);
    case kScore: return score(context, *static_cast<const Score*>(args), rows);
    case kRotationOnAxes: return rotation_on_axes(context, *static_cast<const RotationOnAxes*>(args), rows);
    case kRoundWeights: return round_weights(context, *static_cast<const RoundWeights*>(args), rows);
    case kRotate: return rotate_heads(context, *static_cast<const Rotate*>(args), rows);
    case kLayerNorm: return layer_norm(context, *static_cast<const LayerNorm*>(args), rows);
    case kGelu: return gelu(context, *static_cast<const Gelu*>(args), rows);
    case kDepthwise: return depthwise(context, *static_cast<const Depthwise*>(args), rows);
    case kWriteContext: return write_context(context, *static_cast<const WriteContext*>(args), rows);
    case kAttendFully: return attend_fully(context, *static_cast<const AttendFully*>(args), rows);
    case kAddAdapters: return add_adapters(context, *static_cast<const AddAdapters*>(args), rows);
    case kAttendWithinTexts: return attend_within_texts(context, *static_cast<const AttendWithinTexts*>(args), rows);
    case kPoolTexts: return pool_texts(context, *static_cast<const PoolTexts*>(args), rows);
  }
}

}  // namespace
}  // namespace firstlight
