"""The jobs as Python callers and the command line start them. `cyclegan_export` re-exports each."""
