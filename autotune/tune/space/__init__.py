"""What can be tried on a kernel, and the numbers that describe it, all worked out without tinygrad."""
