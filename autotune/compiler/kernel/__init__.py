"""What a kernel is: how it is captured, encoded, named and read."""
