"""A soak that sends every known way to hurt a shared server at once, beside ordinary requests."""
