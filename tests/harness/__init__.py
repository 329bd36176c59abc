"""What the tests share: jobs, hosts to run them on, MPI launchers and clean-up. docs/testing.md has the tour."""
