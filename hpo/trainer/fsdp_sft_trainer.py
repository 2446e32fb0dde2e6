"""`hpo.trainer.sft_trainer` under the name of verl's older trainer, and with that one's defaults."""

from hpo.config.sft_dialect import OLD_DEFAULTS
from hpo.trainer.sft_trainer import main

if __name__ == "__main__":
    main(defaults=OLD_DEFAULTS)
