"""`logger=wandb` and `logger=mlflow`."""
