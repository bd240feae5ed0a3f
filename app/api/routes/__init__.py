"""This package holds the HTTP routes, with one file for each family of them."""

from fastapi import APIRouter


def all_routers() -> list[APIRouter]:
    """Import and return every router.

    Most routes import transformers, which takes seconds. They are imported here rather than with
    the package, so that `health` and `pages` can be imported alone and answer during start-up.
    """
    from app.api.routes import (
        adapters,
        chat,
        classify,
        completions,
        dashboard,
        health,
        metrics,
        models,
        pages,
        responses,
        tokens,
        training,
        triton_server,
        uploads,
    )

    generation = (completions, chat, responses, classify, models, tokens, triton_server)
    operations = (adapters, training, uploads, health, metrics, dashboard, pages)
    return [module.router for module in (*generation, *operations)]
