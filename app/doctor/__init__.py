"""`loraplex doctor`: an exam over the public routes, and the verdict drawn from it."""
