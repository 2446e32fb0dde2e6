"""verl's name for SFT on Ray. It is `hpo.trainer.sft_trainer`, which uses Ray whenever it has several workers."""

from hpo.trainer.sft_trainer import main

if __name__ == "__main__":
    main()
