"""The names that verl's plug-ins import, as thin calls of hpo's own code. `hpo.aliases` serves them at verl's paths."""
