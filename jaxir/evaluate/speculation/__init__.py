"""Experiments on speculation: timed pairs, their traces, and a simulation that needs no model."""
