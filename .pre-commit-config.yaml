# The tools come from the development environment: pip install -e ".[lint]"
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff check
        entry: ruff check --fix
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        types_or: [python, jupyter]
      - id: layers
        name: import layers
        entry: lint-imports
        language: system
        pass_filenames: false
