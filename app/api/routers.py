"""The routes that clients call to get text."""

from app.api import chat, completions, models, tokens, triton

GENERATION_ROUTERS = [completions.router, chat.router, models.router, tokens.router, triton.router]
