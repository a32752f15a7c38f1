"""All that only a GPU can show, in one run."""
