"""From a recipe, flags and --set to a rendered run."""
