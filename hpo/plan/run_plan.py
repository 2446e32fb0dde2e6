"""The one resolved plan of a run. The same object is printed and then carried out, so the two cannot disagree."""

from dataclasses import dataclass

from hpo.config.schema import Config
from hpo.plan.images import ImageUse
from hpo.plan.layout import Layout
from hpo.plan.passes import Passes, resolve_passes


@dataclass(frozen=True)
class RunPlan:
    config: Config  # What the user asked for.
    layout: Layout  # Where each role and the engine run.
    passes: Passes  # Which passes a step makes over its batch, and how each is cut into micro-batches.
    images: ImageUse | None = None  # Only a dry run looks for them before the data is loaded.

    @classmethod
    def resolve(cls, config: Config, layout: Layout, images: ImageUse | None = None) -> "RunPlan":
        return cls(config, layout, resolve_passes(config, layout), images)
