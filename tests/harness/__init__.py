"""What the tests share: jobs, hosts to run them on, MPI launchers and clean-up. See docs/internals/testing.md."""
