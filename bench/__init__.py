"""Times attnkit beside its peers. Run `python -m bench --help` in the repository's root."""
