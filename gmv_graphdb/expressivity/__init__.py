"""Expressivity analysis: the inputs that no message-passing model can distinguish."""
