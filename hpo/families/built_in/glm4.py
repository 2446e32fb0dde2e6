from hpo.families.adapter import register_family
from hpo.families.built_in.glm import Glm


@register_family("glm4")
class Glm4(Glm):
    """GLM-4-0414 and GLM-Z1 add a norm after the attention and after the MLP."""

    norms_per_layer = 4
