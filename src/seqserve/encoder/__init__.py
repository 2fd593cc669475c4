"""Encoder models: an input (series, text, image) and a head (classify, regress, embed, entities).

An input turns items into the rows of a graph, and a head turns the graph's outputs into answers.
Neither knows the other: a head sees only an `input.Encoder`, and `kinds.KINDS` pairs them.
"""
