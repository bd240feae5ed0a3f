"""These are the limits on a request. Each is far above real use; docs/api.md lists them.

More are in `app.generation`: a text's characters, log-probability entries, and GBNF's size.
"""

HEADER_BYTES = 128 * 2**10
"""This limits all of a request but its body: the URL, headers, chunk extensions and trailers."""
HEADER_FIELDS = 1000
REQUEST_SECONDS = 45.0
"""A client has this long to begin its first request, and this long to send each request."""
UPLOAD_BYTES_PER_SECOND = 500
"""This much of a body earns one more second, but never more than `REQUEST_SECONDS` in hand."""

BODY_BYTES = 8 * 2**20
BODIES_BYTES = 256 * 2**20
"""This limits the bodies of all requests in flight together."""
SMALL_BODY_BYTES = 64 * 2**10
"""This much of each body is not counted in `BODIES_BYTES`, so a small one is never refused."""
JSON_DEPTH = 64
JSON_PARTS = 200_000
"""This limits the objects, arrays and keys in a body. They, not its bytes, make parsing slow."""
JSON_VALUES = 500_000
"""This limits the values in a body, apart from token ids."""
FIELDS = 256
"""This limits the fields of a body, of a message and of a tool."""

CHOICES_PER_PROMPT = 128
CHOICES = 1024
"""This limits the number of prompts times `n`, or times `best_of`."""
TOP_LOGPROBS = 20
LOGPROB_TOKEN_IDS = 128

MIXED_ADAPTERS = 8
MIX_SCALE = 100
"""A scale in a mix may be this far from zero."""

STOP_STRINGS = 64
STOP_TOKEN_IDS = 256
BAD_WORDS = 256
WORD_CHARS = 1024
"""This limits the length of a stop string, a bad word or a name."""
BIASED_TOKENS = 4096
ALLOWED_TOKEN_IDS = 2**18

MESSAGES = 8192
TOOLS = 128
SCHEMA_BYTES = 256 * 2**10
"""This limits the size of a schema, regex, grammar or list of choices, and of all tools."""
TOKENIZE_TOKENS = 2**18
"""/tokenize and /detokenize take this many tokens, or the model's context if that is longer."""

STALLED_READER_SECONDS = 60
"""A client that takes no bytes of its answer for this long is dropped."""
