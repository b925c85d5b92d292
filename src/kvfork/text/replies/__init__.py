"""How models write their replies: reasoning, an answer, and calls of tools."""
