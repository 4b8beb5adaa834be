# An instruction model that grades by a rubric, with no training. docs/prompted.md explains each key.
name: prompted
model: HuggingFaceTB/SmolLM2-135M-Instruct  # A hub id or a folder; with url, the server's name for the model.
rubric: null  # A text file; null takes the built-in rubric.
max_characters: 1000  # Of a query, and of a title.
precision: auto  # Of a local model: bf16 where the hardware has it, else float32.
url: null  # An OpenAI-compatible server, such as https://api.openai.com/v1. The keys below go with it.
key_env: null  # The name of the environment variable that holds the key.
price_input: null  # Dollars for a million tokens.
price_output: null
max_dollars: 5
max_tokens: 8  # Of an answer. A reasoning model needs hundreds.
concurrency: 8
retries: 5
timeout: 60  # Seconds.
