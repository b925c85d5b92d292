"""From a schema that llguidance refuses to one that it takes, and whose values all fit the first.

A schema is expanded into *cases*, each of one JSON type and free of logic. Every step may leave
values out, and none may let one in. A negation is never the complement of what was kept, which
would let in what was left out: the ways to break a keyword are written down like those to fit it.
"""
