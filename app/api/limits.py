"""Every limit on a request. Each is far above real use; docs/api.md lists them."""

BODY_BYTES = 8 * 2**20
JSON_DEPTH = 64
JSON_PARTS = 200_000
"""Objects, arrays and keys in one body: these, not its bytes, make parsing slow."""
FIELDS = 256
"""Of the body itself, a message or a tool."""

CHOICES_PER_PROMPT = 128
CHOICES = 1024
"""Prompts times `n`, or times `best_of`."""
TOP_LOGPROBS = 20
ECHOED_ENTRIES = 4_000_000
"""Echoed prompt tokens over all choices, each counted with its log-probabilities."""

STOP_STRINGS = 64
STOP_TOKEN_IDS = 256
BAD_WORDS = 256
WORD_CHARS = 1024
"""Of a stop string, a bad word or a name."""
BIASED_TOKENS = 4096

MESSAGES = 8192
TOOLS = 128
SCHEMA_BYTES = 256 * 2**10
"""Of a `response_format` schema, and of all tools together."""
TOKENIZE_TOKENS = 2**18
"""For /tokenize and /detokenize, or the model's context if that is longer."""

STALLED_READER_SECONDS = 60
"""A client that takes no bytes of its stream for this long is dropped."""
