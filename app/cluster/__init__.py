"""This package holds the parts of `app.ray_serve`. Only `router` imports Ray."""
