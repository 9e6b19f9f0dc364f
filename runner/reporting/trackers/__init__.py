"""`logger=wandb` and `logger=mlflow`: `tracker.py` posts to `worker.py`, a process that calls the service's client.

The clients cannot share the training process. wandb's replaces `sys.exit`, may prompt for a login, and waits for its
uploads at exit. Nor could they say that a run was killed.
"""
