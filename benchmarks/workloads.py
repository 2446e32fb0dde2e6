"""The work that hpo and TRL are both given, and how each reports on it."""

import argparse
import json
import random
import resource
import sys
from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES = 2, 8
TARGET_REWARD = 0.9
RESULT = "RESULT "


@dataclass(frozen=True)
class Workload:
    prompt: int
    response: int
    system: int = 0  # The tokens of a system prompt, which comes before each prompt.
    prompts: int = PROMPTS
    samples: int = SAMPLES

    def texts(self) -> list[str]:
        """The model has a token for each digit."""
        digits = random.Random(0)
        system = digits.choices("0123456789", k=self.system)
        return ["".join(system + digits.choices("0123456789", k=self.prompt)) for _ in range(self.prompts)]


WORKLOADS = {
    "balanced": Workload(64, 64),
    "long-prompt": Workload(512, 32),
    "long-response": Workload(32, 256),
    "system-prompt": Workload(32, 32, system=512, prompts=8, samples=4),
}


def read_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=[*WORKLOADS, "quickstart"])
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    return parser.parse_intermixed_args()


def report(steps: list[dict[str, float]]) -> None:
    """Each step has `seconds`, of which `generation`, and its mean `reward` and `response` length."""
    print(RESULT + json.dumps(steps), flush=True)


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
