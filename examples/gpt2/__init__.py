"""GPT-2 on kgen. `python -m examples.gpt2 "Some text"` continues the text."""
