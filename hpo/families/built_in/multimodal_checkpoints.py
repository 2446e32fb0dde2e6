from hpo.families.multimodal import train_as_text

# Their language models have the adapters of the same names with `_text` at the end.
train_as_text("gemma4", "qwen3_5", "qwen3_5_moe")
