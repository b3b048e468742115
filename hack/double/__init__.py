"""A stand-in for a vLLM server, for faults and scale. It passes the conformance tests."""
