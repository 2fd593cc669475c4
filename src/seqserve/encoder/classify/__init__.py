"""`/classify`: the classifiers' tasks, their answers and explanations, and their scores."""
