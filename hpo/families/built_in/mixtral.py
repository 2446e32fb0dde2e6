from hpo.families.adapter import Family, register_family
from hpo.families.parts import Experts


@register_family("mixtral")
class Mixtral(Family):
    """Mixtral is Mistral with experts in every layer."""

    attention_arguments = ("sliding_window",)

    def experts(self, layer: int) -> Experts:
        get = self.config.get
        number = get("num_local_experts") or get("num_experts") or 0  # transformers reads both names.
        return Experts(number, get("num_experts_per_tok", 1), self.config["intermediate_size"])
