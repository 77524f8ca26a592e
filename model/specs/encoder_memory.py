"""The memory that images take in a worker, beyond the vision encoder's weights."""

from tercet.model.specs.spec import ModelSpec, VariableResolutionEncoderSpec

ENCODER_CACHE_BYTES = 64 * 2**20
# How many of the largest tiles' tokens may be in the encoder together. The part above one lets a
# small image pass a large one, which can take minutes.
ENCODED_AT_ONCE = 1.25

_VECTORS_PER_PATCH = 4  # its hidden state, query, key and value


def image_working_space(spec: ModelSpec) -> int:
    """Bytes. Tiles of one fixed size are small enough for the ordinary working space."""
    if not isinstance(encoder := spec.vision_encoder, VariableResolutionEncoderSpec):
        return 0
    patch_floats = _VECTORS_PER_PATCH * encoder.patch_bias.shape[0]
    token_bytes = 4 * (encoder.merged_across**2 * patch_floats + spec.hidden_size)
    return ENCODER_CACHE_BYTES + int(ENCODED_AT_ONCE * encoder.max_tokens * token_bytes)
