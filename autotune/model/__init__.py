"""The nouns that every other module shares. They are plain data, and load no tinygrad."""
