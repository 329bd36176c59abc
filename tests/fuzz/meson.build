# The fuzzers.
