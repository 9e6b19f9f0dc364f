# MLflow. Needs the mlflow extra.
kind: mlflow
uri: null         # a server or a store, with no password; null: MLFLOW_TRACKING_URI, or else sqlite:///mlflow.db
experiment: null  # null: MLFLOW_EXPERIMENT_NAME, or else runner
run_name: null    # null: the name of the run's folder
tags: []
timeout: 120      # seconds that the end of a run waits for the tracker, at most
