"""The local cluster, CPU engines and test double behind the demo, tests and benchmarks."""
