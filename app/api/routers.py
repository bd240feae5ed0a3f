"""The routes that clients call to get text."""

from app.api import completions, models

GENERATION_ROUTERS = [completions.router, models.router]
