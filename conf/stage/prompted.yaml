# An instruction model that grades by a rubric, with no training.
_target_: autorel.stages.prompted.PromptedStage
name: prompted  # The stage's name in the work directory.
model: HuggingFaceTB/SmolLM2-135M-Instruct  # A hub id or a folder; with url, the server's name for the model.
rubric: null  # A UTF-8 text file that says what the grades mean; null takes the built-in rubric.
max_characters: 1000  # A longer query or title is cut, for the model only.
named_fields: false  # Give the model each column of columns.title by its name, and not joined by spaces.
precision: auto  # A local model's precision: bf16, float32, or auto for bf16 where the hardware has it.
url: null  # The base URL of an OpenAI-compatible server, which all the keys below need.
key_env: null  # The name of the environment variable that holds the server's key.
price_input: null  # Dollars for a million input tokens, or 0 for a free server; required with url.
price_output: null  # Dollars for a million output tokens, or 0 for a free server; required with url.
price_cached: null  # Dollars for a million input tokens that the server reads from its cache; null takes price_input.
price_cache_write: null  # Dollars for a million input tokens that it writes to its cache; null takes price_input.
products_per_prompt: 1  # How many products of one query a request may hold, up to 26; they can sway each other's grades.
max_dollars: 5  # The spending cap for one command, which annotate's max_dollars replaces.
max_tokens: 8  # The longest answer, which for a reasoning model must be hundreds.
concurrency: 8  # How many requests are in flight at once.
retries: 5  # How many more times a request is sent after a temporary fault.
timeout: 60  # Seconds to wait for the server.
