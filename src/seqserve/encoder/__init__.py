"""Encoder models. Each is an input (series, text, image) and a head (classify, regress, embed).

An input turns items into the rows of a graph, and a head turns the graph's outputs into answers.
Neither imports the other: they meet in `input.Encoded`, and `kinds.KINDS` pairs them.
"""
