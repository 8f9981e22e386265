"""The training loop, its gradient estimators and its optimisers."""
