"""A name that some of verl's scripts use for `hpo.trainer.main_ppo`, which is synchronous by default."""

from hpo.trainer.main_ppo import main

if __name__ == "__main__":
    main()
