"""What predicts a candidate's time before it is compiled: the rankers, and a Gaussian process that corrects them."""
