"""Making a loaded model trainable: its parameters, and its train and eval modes."""
