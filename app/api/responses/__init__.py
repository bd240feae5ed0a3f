"""This package translates between the Responses API and the neutral request and reply."""
