from hpo.families.adapter import Family, register_family


@register_family("granite")
class Granite(Family):
    """Granite is Llama with four multipliers. Three act inside the model, and the fourth divides the logits."""

    def logit_scale(self) -> float:
        return 1 / self.config.get("logits_scaling", 1)
