"""verl's name for `recipe.dapo.main`."""

from recipe.dapo.main import main

if __name__ == "__main__":
    main()
