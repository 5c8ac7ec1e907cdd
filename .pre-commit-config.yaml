# The tools in .venv, so that a commit and `make lint` never disagree.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: lint-imports
        name: import contracts
        entry: .venv/bin/lint-imports
        language: system
        files: ^(moefp8/|pyproject\.toml)
        pass_filenames: false
