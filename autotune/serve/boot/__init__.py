"""This folder goes on the PYTHONPATH of programs that autotune runs, so it holds nothing but `sitecustomize`."""
