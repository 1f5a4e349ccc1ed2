"""A placeholder for a framework's checkout. `plan` needs only the names of the build files."""

raise SystemExit("These tables can be planned and explained. There is no source here to build.")
