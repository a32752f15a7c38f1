"""The opt space, and what predicts a candidate's time without lowering it."""
