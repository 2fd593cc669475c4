"""Encoder models: an input (series, text, image) and a head (classify, regress, embed, entities).

An input turns items into the rows of a graph, and a head turns the graph's outputs into answers.
No input knows a head: they meet in `input.Encoded`, and `kinds.KINDS` pairs them.
"""
