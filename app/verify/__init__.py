"""Whether a server, any OpenAI-compatible one, answers as transformers + PEFT do."""
