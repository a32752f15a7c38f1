"""tinygrad's own language-model app, `python -m tinygrad.llm`, which does not start on the 0.14.0 wheel.

autotune tune --gguf model.gguf
python examples/llm.py --model model.gguf                    # untuned
autotune run -- python -m tinygrad.llm --model model.gguf    # tuned: `run` supplies the missing module too
"""

from autotune.compiler import llm_app


def main() -> None:
    llm_app.make_importable()
    from tinygrad.llm.cli import main as chat

    chat()


if __name__ == "__main__":
    main()
