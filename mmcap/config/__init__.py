"""The config keys, and reading them from YAML files and overrides."""
