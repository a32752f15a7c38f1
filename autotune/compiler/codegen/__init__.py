"""From a kernel and a candidate to a program."""
