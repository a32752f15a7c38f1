"""Time to a tuned model, beside stock BEAM."""
