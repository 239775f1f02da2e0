"""The output of an evaluation. Imports run from result and rendering down to diagnosis, replay and episodes."""
