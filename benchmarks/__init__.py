"""Benchmarks. They are for measuring, and are no part of the public interface."""
