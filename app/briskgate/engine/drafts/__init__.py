"""Guesses at a reply's next tokens, and the choice of those that are worth computing.

A guess is only ever checked against the token that the model chooses, so it cannot change a reply.
"""
