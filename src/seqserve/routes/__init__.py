"""What can be asked of a model. Each folder has one route: its options, tasks and answers."""
