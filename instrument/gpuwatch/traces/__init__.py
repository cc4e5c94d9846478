"""A Kineto trace → its summary. Never imported in a training process."""
