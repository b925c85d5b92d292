"""Any other decoder: its transformers class runs the layers, and a backend the attention.

Importing these modules imports transformers' modelling code, which a native model does without.
"""
