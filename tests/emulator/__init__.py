"""Runs the shipped GPU source on the CPU, behind the shipped launchers. It proves logic, not speed, and
not that a driver agrees. docs/internals/contributing.md says what it checks."""
