"""A model family from a plug-in: with this adapter, OLMo 3 is packed, and each shared token is computed once.

    python -m hpo.trainer.main_ppo --config-name quickstart \
        plugins=examples/family.py \
        actor_rollout_ref.model.path=allenai/Olmo-3-7B-Instruct

To write one, read the family's `modeling_*.py` in transformers, and state how it differs from Llama's. `Family` lists
what can be stated. Then compare it with transformers, as tests/families/test_example.py does for this file.
"""

from hpo.families import Family, register_family


@register_family("olmo3")  # This is the `model_type` in the model's config.json.
class Olmo3(Family):
    # Olmo3Attention passes `sliding_window=` to the attention function. hpo refuses it unless it is declared here.
    attention_arguments = ("sliding_window",)
    # Its `q_norm` and `k_norm` are as wide as all heads together. The memory estimate counts them.
    query_key_norm = "across_heads"
