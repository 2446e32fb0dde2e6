"""The import paths that verl plug-ins use."""
