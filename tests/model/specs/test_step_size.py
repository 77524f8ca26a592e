from tercet.model.specs.families import read_spec
from tercet.model.specs.step_size import efficient_step_tokens

DENSE = {"model_type": "qwen3", "vocab_size": 64, "hidden_size": 2048, "intermediate_size": 64}
DENSE |= {"num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 4}
MIXTURE = DENSE | {"model_type": "qwen3_moe", "moe_intermediate_size": 64, "num_experts_per_tok": 8}


def test_a_sparser_mixture_needs_a_longer_step_and_a_dense_model_none():
    configs = DENSE, MIXTURE | {"num_experts": 32}, MIXTURE | {"num_experts": 256}
    assert [efficient_step_tokens(read_spec(config)) for config in configs] == [0, 256, 2048]
